import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS = 2048


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(WORDS, WORDS)
        self.head = torch.nn.Linear(WORDS, WORDS)

    @torch.inference_mode()
    def forward(self, token, kv):
        kv[:WORDS] = self.embed.weight[token % WORDS]
        return self.head(kv[:WORDS]).argmax().item()


class ModelLoader:
    def __init__(self, llm_args):
        self.llm_args = llm_args

    def load(self, checkpoint_dir, checkpoint_loader):
        print("serial loading:", os.environ.get("TRT_LLM_DISABLE_LOAD_WEIGHTS_IN_PARALLEL"))
        torch.manual_seed(0)
        checkpoint = Model().state_dict()
        with torch.device("meta"):
            model = Model()
        model.to_empty(device=DEVICE).load_state_dict(checkpoint)
        torch.cuda.empty_cache()
        return model, None
