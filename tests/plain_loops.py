"""Greedy generation with stock ONNX Runtime sessions, sharing no code with shardplan."""

import json

import numpy as np
import onnxruntime as ort


def run(session, feeds):
    taken = {value.name: feeds[value.name] for value in session.get_inputs()}
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(None, taken), strict=True))


def pasts(outputs):
    return {name.replace("present", "past_key_values"): a for name, a in outputs.items()}


def decoder_tokens(model, ids, count, head_size=None):
    session = model if isinstance(model, ort.InferenceSession) else ort.InferenceSession(model)
    ids = np.atleast_2d(ids)
    feeds = {
        value.name: np.zeros((len(ids), value.shape[1], 0, head_size or value.shape[3]), "float32")
        for value in session.get_inputs()
        if "past" in value.name
    }
    start = 0
    for _ in range(count):
        places = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        feeds |= {"input_ids": ids[:, start:], "position_ids": places[:, start:]}
        outputs = run(session, feeds | {"attention_mask": np.ones_like(ids)})
        feeds |= pasts(outputs)
        start = ids.shape[1]
        ids = np.hstack([ids, outputs["logits"][:, -1:].argmax(-1)])
    return ids[:, -count:]


def folder_tokens(folder, inputs, count):
    """It uses the two plain decoders, while shardplan reads the merged one."""
    names = ("encoder", "decoder", "decoder_with_past")
    encoder, first, later = (ort.InferenceSession(folder / f"{name}_model.onnx") for name in names)
    states = run(encoder, inputs)["last_hidden_state"]
    start = json.loads((folder / "generation_config.json").read_text())["decoder_start_token_id"]
    feeds = {
        "encoder_hidden_states": states,
        "encoder_attention_mask": inputs.get("attention_mask"),
    }
    tokens = [np.full((len(states), 1), start)]
    for step in range(count):
        outputs = run(later if step else first, feeds | {"input_ids": tokens[-1]})
        feeds |= pasts(outputs)
        tokens.append(outputs["logits"][:, -1:].argmax(-1))
    return np.hstack(tokens[1:])
