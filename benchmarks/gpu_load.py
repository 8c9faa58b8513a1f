"""Compares the GEMM load with PyTorch on GPU 0: python benchmarks/gpu_load.py [SECONDS] [ROUNDS]

It needs a GPU, cuBLAS and PyTorch. It exits with 1 if the load's GEMM throughput is below 97% of
PyTorch's, or if an injected bit flip is not detected.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch

from pytest_fabric.agent import gemm
from pytest_fabric.agent.gpu_benchmark import get_process_context

MATRIX_SIZE, BATCH_SIZE = 8192, 128
MIN_THROUGHPUT_RATIO = 0.97
SENSOR_LEGEND = " C, mW, MHz, throttle reasons:"


def measure_pytorch(rows: torch.Tensor, columns: torch.Tensor, seconds: float) -> float:
    """Return the TFLOPS of a linear layer's GEMM. The first third of `seconds` is warm-up."""
    out, start_time, gemm_count, window_start = torch.empty_like(rows), time.monotonic(), 0, 0.0
    while (now := time.monotonic()) < start_time + seconds:
        if not window_start and now > start_time + seconds / 3:
            window_start, gemm_count = now, 0
        for _ in range(BATCH_SIZE):
            torch.matmul(rows, columns.T, out=out)
        torch.cuda.synchronize()
        gemm_count += BATCH_SIZE
    return 2 * MATRIX_SIZE**3 * gemm_count / (now - window_start) / 1e12


def measure_builtin(
    problem: gemm.GemmProblem, multiply: Callable[[], None], seconds: float
) -> dict:
    result: dict = {}
    gemm.run_gemm_loop(result, problem, multiply, seconds, gemm.SensorTrace(0))
    return result


def copy_to_tensor(problem: gemm.GemmProblem, address: int) -> torch.Tensor:
    data = bytearray(problem.context.cuda.read(address, problem.size))
    return torch.frombuffer(data, dtype=torch.bfloat16).view(MATRIX_SIZE, MATRIX_SIZE).cuda()


def count_mismatches_after_bit_flip(problem: gemm.GemmProblem, multiply: Callable[[], None]) -> int:
    """Flip the lowest bit of one value in one GEMM result, and return the mismatch count."""
    cuda, address, calls = problem.context.cuda, problem.output + 2 * 12_345_678, iter(range(10**9))

    def multiply_with_bit_flip() -> None:
        multiply()
        if next(calls) == 10:
            cuda.write(address, bytes([cuda.read(address, 1)[0] ^ 1]))

    return measure_builtin(problem, multiply_with_bit_flip, 1)["wrong"]


def main(seconds: float = 10, rounds: float = 3) -> int:
    context = get_process_context({"libraries": []})
    problem = gemm.GemmProblem(context, MATRIX_SIZE, seed=0)
    library, version = gemm.find_cublas(context, [], torch.cuda.get_device_capability()[0])
    cublas = gemm.create_cublas_gemm(problem, library)
    identical_inputs = [
        copy_to_tensor(problem, address) for address in (problem.rows, problem.columns)
    ]
    random_inputs = [
        torch.randn(MATRIX_SIZE, MATRIX_SIZE, dtype=torch.bfloat16, device="cuda") for _ in range(2)
    ]
    print(f"{torch.cuda.get_device_name()}, cuBLAS {version}, PyTorch {torch.__version__}")
    print("TFLOPS: load, load with verification, PyTorch on the same data, PyTorch on randn")
    rows, mismatch_count = [], 0
    for _ in range(int(rounds)):
        result = measure_builtin(problem, cublas, seconds)
        mismatch_count += result["wrong"]
        overall = 2 * MATRIX_SIZE**3 * result["products"] / result["seconds"] / 1e12
        rows.append(
            (
                result["tflops"],
                overall,
                measure_pytorch(*identical_inputs, seconds),
                measure_pytorch(*random_inputs, seconds),
            )
        )
        print(*(f"{value:8.1f}" for value in rows[-1]), SENSOR_LEGEND, result["trace"][-1])
    builtin_tflops, _, *pytorch_tflops = map(statistics.median, zip(*rows, strict=True))
    ratios = (f"{builtin_tflops / tflops:.1%}" for tflops in pytorch_tflops)
    print(f"the load reaches {' and '.join(ratios)} of PyTorch")
    fallback_result = measure_builtin(problem, gemm.create_builtin_gemm(problem), seconds / 2)
    fallback_tflops, fallback_sample = fallback_result["tflops"], fallback_result["trace"][-1]
    print(f"without cuBLAS: {fallback_tflops:.1f}", SENSOR_LEGEND, fallback_sample)
    print(f"result mismatches: {mismatch_count} with cuBLAS, {fallback_result['wrong']} without")
    detected_count = count_mismatches_after_bit_flip(problem, cublas)
    print(f"result mismatches after one bit flip: {detected_count}")
    return int(
        builtin_tflops < MIN_THROUGHPUT_RATIO * max(pytorch_tflops)
        or detected_count != 1
        or mismatch_count + fallback_result["wrong"] > 0
    )


if __name__ == "__main__":
    sys.exit(main(*map(float, sys.argv[1:])))
