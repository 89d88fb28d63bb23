"""Steps per second of tfloop, of its peers, and of the limit: a compiled block with no metrics."""

import argparse
import statistics

import harness
import variants

KERAS_3 = ("read back each step", "fit", "fit, 50 a call", "fit, 50 a call, XLA")
ORBIT = ("Orbit", "Orbit, XLA")


def entries(workload, replicas):
    case = (workload, replicas)
    cnn = workload == "CNN"
    found = {
        # The closest comparisons take their turns next to each other.
        "plain block": (variants.plain_block, *case, False),
        "plain block, XLA": (variants.plain_block, *case, True),
        "tfloop": (variants.tfloop_fit, *case),
        "tfloop's block": (variants.tfloop_block, *case),
        "tfloop, XLA" if cnn else "tfloop, no XLA": (variants.tfloop_fit, *case, cnn),
        "read back each step": (variants.reading_back, *case),
        "fit": (variants.keras_fit, *case),
        "fit, 50 a call": (variants.keras_fit_at_best, *case, False),
        "fit, 50 a call, XLA": (variants.keras_fit_at_best, *case, True),
        "Orbit": (variants.orbit_controller, *case),
        "Orbit, XLA": (variants.orbit_controller, *case, True),
    }
    if not cnn:
        found["tfloop, Keras's AUCs"] = (variants.tfloop_fit, *case, None, False, "float32", False)
    else:
        found["fit, 50 a call, fused"] = (variants.keras_fit_at_best, *case, False, True)
        found["tfloop, fused"] = (variants.tfloop_fit, *case, None, True)
        if any(flag in harness.cpu_info() for flag in ("avx512_bf16", "amx_bf16")):
            found["tfloop, fused, bfloat16"] = (
                variants.tfloop_fit,
                *case,
                None,
                True,
                "mixed_bfloat16",
            )
    return found


def report(workload, results):
    rates = {}
    for name, rounds in results.items():
        if isinstance(rounds, str):
            print(f"  {name:<26}fails: {rounds}")
        else:
            rates[name] = [steps / seconds for steps, seconds in rounds]
            print(f"  {name:<26}{harness.spread(rates[name], digits=int(workload == 'CNN'))}")

    def compare(ours, names, what, target=None):
        others = [name for name in names if name in rates]
        if ours in rates and others:
            best = max(others, key=lambda name: statistics.median(rates[name]))
            ratio = statistics.median(a / b for a, b in zip(rates[ours], rates[best]))
            harness.verdict(f"{ours} / {what} ({best})", ratio, target)

    target = 0.95 if workload == "CNN" else 0.8
    compare("tfloop", ["tfloop's block"], "the same block without metrics", target)
    compare("tfloop", ["plain block", "plain block, XLA"], "a block without a guard either", target)
    if workload != "CNN":
        compare("tfloop", KERAS_3 + ORBIT, "best peer", 1.2 if workload == "50 labels" else 1.5)
        compare("tfloop, Keras's AUCs", KERAS_3 + ORBIT, "best peer", 1.0)
        return
    compare("tfloop", KERAS_3, "best unfused peer")
    compare("tfloop, fused", [*ORBIT, "fit, 50 a call, fused"], "best fused peer", 1.0)
    compare("tfloop, fused, bfloat16", ORBIT, "peer in float32", 1.4)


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
            chosen = {
                k: v
                for k, v in entries(workload, replicas).items()
                if not args.only or k in args.only
            }
            report(workload, harness.race(chosen, args.rounds))


if __name__ == "__main__":
    main()
