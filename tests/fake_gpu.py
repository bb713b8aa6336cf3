"""Fake hardware: an nvidia-smi, and an NVML library for the real Python bindings to load."""

import subprocess
import sys

from tests.support import write

_SMI = """\
#!{python}
import sys, time
words, mode = " ".join(sys.argv[1:]), {mode!r}
if words == "--query-gpu=index --format=csv":
    print("index\\n0")
elif words.startswith("--query-gpu=index "):
    print("0")
elif mode == "hangs":
    time.sleep(60)
elif mode == "fails":
    sys.exit("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.")
elif words == "-L":
    print("GPU 0: Fake T4 (UUID: GPU-1234)")
elif not words:
    lines = [""] * 12
    lines[2] = "| NVIDIA-SMI 525.0  Driver Version: 525.0  CUDA Version: 12.0 |"
    lines[9] = "| N/A 30C P0 | 2000MiB / 16000MiB | 37% Default |"
    print("\\n".join(lines))
else:
    print("0, [N/A], 4000, 16000" if mode == "mig" else "0, 37, 4000, 16000")
"""

_NVML = """
int nvmlInitWithFlags(unsigned flags) { return %d; }
const char *nvmlErrorString(int code) { return "fake failure"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetUtilizationRates(long handle, unsigned *busy) { *busy = 10 * handle; return 0; }
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *memory) {
    memory[0] = 8000ULL << 20; memory[2] = (1000ULL * handle) << 20; return 0;
}
"""


def nvidia_smi(folder, mode="works"):
    write(folder / "nvidia-smi", _SMI.format(python=sys.executable, mode=mode)).chmod(0o755)
    return folder


def nvml(folder, init_status=0):
    source = write(folder / "nvml.c", _NVML % init_status)
    library = folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return folder


def without(folder, *packages):
    """A folder for PYTHONPATH that makes these packages look uninstalled."""
    write(folder / "sitecustomize.py", f"import sys\nsys.modules.update(dict.fromkeys({packages}))")
    return folder
