"""Start real vLLM with a shadow, run the drill, and stop. `make demo` runs this."""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DOWNLOAD = Path(__file__).resolve().parent.parent / "scripts" / "download_model.py"
BIN = Path(sys.executable).parent
ON_CPU = importlib.metadata.version("vllm").endswith("+cpu")
CPU_FLAGS = ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", str(256 << 20)]
CPU_ENV = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_WAIT_POLICY": "passive",
}


def is_armed(folder: Path) -> bool:
    status = subprocess.run(
        [BIN / "shadow-engine", "status", "--json", "--dir", folder], capture_output=True
    )
    return status.returncode == 0 and json.loads(status.stdout)["armed"]


def main(model: str, scratch: Path) -> int:
    if failed := subprocess.call([sys.executable, DOWNLOAD, model]):
        return failed
    folder, log = scratch / "worker", scratch / "log"
    command = ["serve", model, "--host", "127.0.0.1", "--port", "0", "--max-model-len", "1024"]
    command += CPU_FLAGS if ON_CPU else ["--gpu-memory-utilization", "0.7"]
    command += ["--shadow-engine", "--shadow-dir", str(folder)]
    env = os.environ | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    env |= {"PATH": f"{BIN}:{env['PATH']}"} | (CPU_ENV if ON_CPU else {})
    print("$ vllm", *command, flush=True)
    with log.open("w") as output, log.open(errors="replace") as lines:
        worker = subprocess.Popen([BIN / "vllm", *command], stdout=output, stderr=output, env=env)
        try:
            while not is_armed(folder):
                if worker.poll() is not None:
                    print(log.read_text(errors="replace")[-8000:])
                    return 1
                print(*(line for line in lines if " shadow-engine: " in line), sep="", end="")
                time.sleep(2)
            for step in ("status", "drill"):
                print(f"\n$ shadow-engine {step}", flush=True)
                code = subprocess.call([BIN / "shadow-engine", step, "--dir", folder])
            if ON_CPU:
                print("\nThis ran on the CPU, where computing tokens is most of the gap.")
            return code
        finally:
            worker.terminate()
            worker.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(parser.parse_args().model, Path(name)))
