"""Benchmarks beside DTensor, DDP, FSDP2 and hand-written Megatron layers. Each ratio is from one interleaved run."""

import argparse
import importlib
import os
import platform

NAMES = ["llama", "decode", "dispatch", "reshards", "gpt2", "profile_gpt2", "data_parallel", "pipeline"]
NAMES += ["planning", "scaling", "auto", "memory", "checkpoints", "endurance"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="cuda needs a GPU for each real rank")
    parser.add_argument("--quick", action="store_true", help="tiny sizes for llama and decode, to see that they run")
    parser.add_argument("--profile", action="store_true", help="show where the time of llama, decode and dispatch goes")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases of llama or pipeline with this text")
    parser.add_argument("--rounds", type=float, default=1, help="multiplies the number of timed rounds")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}: choose from {', '.join(NAMES)}")
    os.environ |= {"OMP_NUM_THREADS": "1", "BENCHMARK_ROUNDS": str(options.rounds), "TRANSFORMERS_VERBOSITY": "error"}
    os.environ |= {"BENCHMARK_QUICK": "1" * options.quick, "BENCHMARK_PROFILE": "1" * options.profile}
    os.environ["BENCHMARK_ONLY"] = options.only
    os.environ |= {"TORCH_LOGS": "-all", "PYTHONWARNINGS": "ignore::UserWarning"}  # the peers' advice
    os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler's line at each start and stop
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU: use --device cpu")
    print(f"torch {torch.__version__}, {options.device}, {os.cpu_count()} {platform.machine()} cores, a thread a rank")
    for name in options.names or NAMES:
        benchmark = importlib.import_module(name)
        print(f"\n{name}: {benchmark.__doc__.splitlines()[0]}", flush=True)
        benchmark.main()
