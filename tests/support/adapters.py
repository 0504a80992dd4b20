"""LoRA adapters with random weights, made and saved by PEFT."""

import copy

import peft
import torch


def save_adapter(folder, model, seed=0, dtype=torch.float32, base="", noise=0.1, **options):
    """Returns PEFT's model, which is the specification."""
    options = {"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | options
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options))
    adapted.peft_config["default"].base_model_name_or_path = str(base) or None
    own = [each for name, each in adapted.named_parameters() if "lora_" in name]
    for each in own:
        each.data = (torch.randn_like(each) * noise).to(dtype)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    for each in own:
        each.data = each.data.float()
    return adapted.eval()
