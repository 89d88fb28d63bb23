"""Steps per second of tfloop, of its peers, and of the limit: a compiled block with no metrics."""

import argparse
import functools
import statistics

import harness
import variants

KERAS_3 = ("read back each step", "fit", "fit, 50 a call", "fit, 50 a call, XLA")
ORBIT = ("Orbit", "Orbit, XLA")
# The flags of a processor that computes in bfloat16.
BFLOAT16_FLAGS = ("avx512_bf16", "amx_bf16")


def entries(workload, replicas):
    """Returns the variants that race on a workload, by name, as `harness.race` takes them."""

    def entry(variant, **options):
        return (functools.partial(variant, **options), workload, replicas)

    # The closest comparisons take their turns next to each other.
    racers = {
        "plain block": entry(variants.plain_block, xla=False),
        "plain block, XLA": entry(variants.plain_block, xla=True),
        "tfloop": entry(variants.tfloop_fit),
        "tfloop's block": entry(variants.tfloop_block),
    }
    # The opposite of what tfloop's rule chooses on a CPU.
    if workload == "CNN":
        racers["tfloop, XLA"] = entry(variants.tfloop_fit, xla=True)
    else:
        racers["tfloop, no XLA"] = entry(variants.tfloop_fit, xla=False)
    racers |= {
        "read back each step": entry(variants.reading_back),
        "fit": entry(variants.keras_fit),
        "fit, 50 a call": entry(variants.keras_fit_at_best, xla=False),
        "fit, 50 a call, XLA": entry(variants.keras_fit_at_best, xla=True),
        "Orbit": entry(variants.orbit_controller),
        "Orbit, XLA": entry(variants.orbit_controller, xla=True),
    }
    if workload != "CNN":
        racers["tfloop, Keras's AUCs"] = entry(variants.tfloop_fit, keras_aucs=True)
        return racers
    racers["fit, 50 a call, fused"] = entry(variants.keras_fit_at_best, xla=False, fused=True)
    racers["tfloop, fused"] = entry(variants.tfloop_fit, fused=True)
    if any(flag in harness.cpu_info() for flag in BFLOAT16_FLAGS):
        in_bfloat16 = entry(variants.tfloop_fit, fused=True, policy="mixed_bfloat16")
        racers["tfloop, fused, bfloat16"] = in_bfloat16
    return racers


def print_rates(workload, results):
    """Prints each variant's speed or failure, and returns each one's steps per second by round."""
    digits = 1 if workload == "CNN" else 0
    rates = {}
    for name, rounds in results.items():
        if isinstance(rounds, str):
            print(f"  {name:<26}fails: {rounds}")
        else:
            rates[name] = [steps / seconds for steps, seconds in rounds]
            print(f"  {name:<26}{harness.spread(rates[name], digits=digits)}")
    return rates


def print_ratio(rates, ours, peers, description, target=None):
    """Prints how many times faster one variant is than the fastest of `peers`, if both ran."""
    finished = [name for name in peers if name in rates]
    if ours not in rates or not finished:
        return
    best = max(finished, key=lambda name: statistics.median(rates[name]))
    ratios = [our_rate / peer_rate for our_rate, peer_rate in zip(rates[ours], rates[best])]
    harness.verdict(f"{ours} / {description} ({best})", statistics.median(ratios), target)


def print_verdicts(workload, rates):
    """Holds tfloop's speed against the limit and against its peers."""
    compare = functools.partial(print_ratio, rates)
    target = 0.95 if workload == "CNN" else 0.8
    compare("tfloop", ["tfloop's block"], "the same block without metrics", target)
    compare("tfloop", ["plain block", "plain block, XLA"], "a block without a guard either", target)
    if workload == "CNN":
        compare("tfloop", KERAS_3, "best unfused peer")
        compare("tfloop, fused", [*ORBIT, "fit, 50 a call, fused"], "best fused peer", target=1.0)
        compare("tfloop, fused, bfloat16", ORBIT, "peer in float32", target=1.4)
    else:
        target = 1.2 if workload == "50 labels" else 1.5
        compare("tfloop", KERAS_3 + ORBIT, "best peer", target)
        compare("tfloop, Keras's AUCs", KERAS_3 + ORBIT, "best peer", target=1.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", default=list(variants.WORKLOADS), choices=variants.WORKLOADS
    )
    parser.add_argument("--replicas", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--only", nargs="+", help="the names of the variants to run")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    harness.print_machine()
    for workload in args.workloads:
        for replicas in args.replicas:
            harness.case(f"{workload} x {replicas}", "steps/s, median (least-most)")
            racers = entries(workload, replicas)
            if args.only:
                racers = {name: entry for name, entry in racers.items() if name in args.only}
            rates = print_rates(workload, harness.race(racers, args.rounds))
            print_verdicts(workload, rates)


if __name__ == "__main__":
    main()
