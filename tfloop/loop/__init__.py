"""The training loop. Start reading at `trainer.py`.

Training has two sides, which meet only between *blocks* of steps. The graph side (`steps/`) runs a
whole block in one compiled call. The host side (`controller.py`) decides how long each block is,
and logs, validates and saves between them. All that changes meanwhile is in `state/`, and
`saving/` writes it to the run's folder.

A *worker* is one process of a cluster, and the *chief* is worker 0. A *replica* is one device's
copy of the model. When a global batch has fewer rows than there are replicas, those left without
get a *stand-in* row, which must count for nothing.
"""
