import json
import socket
import sys
from types import SimpleNamespace

from tensorrt_llm._torch.pyexecutor._util import KvCacheCreator
from tensorrt_llm._torch.pyexecutor.model_loader import ModelLoader


class BaseWorker:
    def __init__(self, llm_args):
        self.llm_args, self.resources = llm_args, {}

    def setup_engine(self):
        self.model, _ = ModelLoader(self.llm_args).load(self.llm_args.model, None)
        if hasattr(self.llm_args, "encoder"):
            return
        creator = KvCacheCreator(self.model)
        if not hasattr(self.llm_args, "skip_estimation"):
            creator.build_managers(self.resources, True)
            self.model(0, self.resources["kv"])
            creator.configure_kv_cache_capacity()
            creator.teardown_managers(self.resources)
        creator.build_managers(self.resources, False)


def worker_main():
    worker = BaseWorker(SimpleNamespace(**json.loads(sys.argv[1])))
    worker.setup_engine()
    link = socket.socket(fileno=int(sys.argv[2])).makefile("rw")
    print("ready", file=link, flush=True)
    while line := link.readline():
        print(worker.model(int(line), worker.resources["kv"]), file=link, flush=True)
