"""Request fields that change the answer on other servers, or on another of Baton's routes.

Ignoring one would give a wrong answer with a 200, so each is translated or refused. A route that declares a
field of the same name overrides its entry here.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

NeutralValues = Mapping[str, tuple[Any, ...]]  # by field, the values that leave its feature off

_LENGTH_FIELDS = (
    "max_completion_tokens", "max_new_tokens", "max_output_tokens", "max_tokens", "n_predict", "num_predict",
)  # fmt: skip


def aliases(length_field: str) -> Mapping[str, str]:
    """Map other servers' field names to Baton's. `length_field` is the route's name for `max_tokens`."""
    return dict.fromkeys(_LENGTH_FIELDS, length_field) | {
        "min_new_tokens": "min_tokens",
        "no_stop_trim": "include_stop_str_in_output",
        "random_seed": "seed",
        "repeat_penalty": "repetition_penalty",
        "sampling_seed": "seed",
        "stop_sequences": "stop",
    }


# A field that only tunes one of these, as `mirostat_tau` tunes `mirostat`, needs no entry.
UNSUPPORTED: NeutralValues = MappingProxyType({
    # vLLM
    "add_special_tokens": (), "best_of": (1,), "chat_template": (), "documents": ([],),
    "guided_whitespace_pattern": (), "kv_transfer_params": (), "length_penalty": (1,),
    "logits_processors": ([],), "logprob_token_ids": (), "lora_request": (),
    "prompt_embeds": (), "prompt_logprobs": (), "repetition_detection": (), "structural_tag": (),
    "thinking_token_budget": (-1,), "use_beam_search": (False,), "vllm_xargs": ({},),
    # SGLang
    "custom_logit_processor": (), "custom_params": ({},), "ebnf": ("",), "image_data": ([],),
    "audio_data": ([],), "video_data": ([],), "input_embeds": (), "input_ids": (), "lora_path": ("",),
    "regex": ("",), "return_hidden_states": (False,), "return_logprob": (False,), "sampling_params": ({},),
    "separate_reasoning": (True,), "session_params": (), "stop_regex": ([], ""),
    # llama.cpp
    "adaptive_target": (-1,), "dry_multiplier": (0,), "dynatemp_range": (0,), "grammar_lazy": (False,),
    "grammar_triggers": ([],), "lora": ([],), "min_keep": (0, 1), "mirostat": (0,), "mirostat_mode": (0,),
    "n_cmpl": (1,), "n_indent": (0,), "n_predict": (-1,), "n_probs": (0,), "reasoning_budget": (-1,),
    "repeat_last_n": (-1,), "samplers": ([],), "t_max_predict_ms": (0, -1), "tfs_z": (1,),
    "thinking_budget_tokens": (-1,), "top_n_sigma": (-1, 0), "typical_p": (1,), "xtc_probability": (0,),
    # Ollama
    "context": ([],), "format": ("",), "images": ([],), "num_predict": (-1,), "options": ({},),
    "raw": (False,), "template": ("",), "think": (),
    # TGI and transformers
    "adapter_id": (), "bad_words_ids": ([],), "do_sample": (True,), "epsilon_cutoff": (0,),
    "eta_cutoff": (0,), "generation_config": ({},), "guidance_scale": (1,), "max_length": (),
    "no_repeat_ngram_size": (0,), "num_beams": (1,), "num_return_sequences": (1,), "parameters": ({},),
    "penalty_alpha": (0,), "return_full_text": (False,), "suppress_tokens": ([],), "tool_prompt": (),
    "top_n_tokens": (0,), "truncate": (), "watermark": (False,),
    # Hosted APIs. The openai package unpacks `extra_body`, so one that arrives was written by hand.
    "enable_thinking": (), "extra_body": ({},), "moderation": (), "store": (False,), "thinking_budget": (),
    "top_a": (0,),
    # Baton's other routes
    "add_generation_prompt": (True,), "chat_template_kwargs": ({},), "continue_final_message": (False,),
    "echo": (False,), "input": (), "instructions": ("",), "logprobs": (False,), "messages": ([],),
    "output_config": ({},), "output_format": (), "prompt": ("",), "reasoning": ({},), "reasoning_effort": (),
    "response_format": ({"type": "text"},), "suffix": ("",), "system": ("",), "text": ({},), "thinking": (),
    "tool_choice": ("none", "auto"), "tools": ([],), "top_logprobs": (0,), "parallel_tool_calls": (True,),
})  # fmt: skip

# The field that the error suggests in place of a refused one, if the route has it.
REPLACEMENTS: Mapping[str, str] = MappingProxyType({
    "ebnf": "structured_outputs.grammar",
    "enable_thinking": "chat_template_kwargs.enable_thinking",
    "format": "structured_outputs.json",
    "reasoning": "reasoning_effort",
    "regex": "structured_outputs.regex",
    "response_format": "structured_outputs.json",
    "think": "chat_template_kwargs.enable_thinking",
    "thinking": "reasoning_effort",
    "truncate": "truncate_prompt_tokens",
})  # fmt: skip
