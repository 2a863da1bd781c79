"""Small models, their batches, and the training loop that runs them on the CPU and on a mesh."""

import numpy as np
import torch
import transformers as hf
from torch import nn

from architectures import tiny_model
from support import llama


def text(step, length=8):
    ids = torch.randint(3, 60, (4, length), generator=torch.Generator().manual_seed(step))
    mask = torch.ones_like(ids)
    mask[1, -3:] = mask[2, :2] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images(step):
    pixels = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(step))
    return {"pixel_values": pixels, "labels": torch.tensor([0, 1, 1, 0])}


def mixtral():
    model = tiny_model("mixtral")[0]
    model.config.output_router_logits = True
    return model


SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "llama": (lambda: llama(tie_word_embeddings=True), text),
    "mixtral": (mixtral, text),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=64,
                d_model=32,
                d_kv=8,
                d_ff=64,
                num_layers=2,
                num_heads=4,
                dropout_rate=0.0,
                decoder_start_token_id=0,
            )
        ),
        text,
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(
            hf.ViTConfig(**SIZES, intermediate_size=64, image_size=16, patch_size=8)
        ),
        images,
    ),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
        ),
        images,
    ),
}


def made(name):
    torch.manual_seed(0)
    return MODELS[name][0]().train()


def train(model, optimizer, batches, steps=range(3), each_step=lambda: None):
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    seen = []
    for step in steps:
        for part in range(2):
            loss = model(**batches(2 * step + part)).loss
            loss /= 2
            loss.backward()
            seen.append(loss.item())
        seen.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
        schedule.step()
        each_step()
        optimizer.zero_grad()
    return seen


def assert_same_state(model, expected, atol=1e-5):
    found = model.state_dict()
    assert list(found) == list(expected.state_dict())
    for name, tensor in expected.state_dict().items():
        np.testing.assert_allclose(found[name].cpu(), tensor.cpu(), atol=atol, err_msg=name)


PROMPTS = {
    "input_ids": torch.tensor([[0, 0, 5, 9, 11], [7, 3, 8, 20, 4]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1, 1], [1] * 5]),
    "pad_token_id": 0,
}
