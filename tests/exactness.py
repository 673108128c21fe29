"""What the CPU's and the GPU's tests of exactness share."""

PLAIN = {"speculative_algorithm": "none", "disable_cuda_graph": True, "disable_radix_cache": True}
FEW = dict.fromkeys([7, 8, 9], 20)  # With this bias a tiny model repeats itself, so that some drafts are right.
SAMPLINGS = [
    {"temperature": 0, "logit_bias": FEW},
    {"temperature": 1},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "logit_bias": FEW, "frequency_penalty": 0.1},
    {"temperature": 1.3, "top_p": 0.7, "min_p": 0.01},
]


def answer(completion):
    return completion.token_ids, completion.logprobs, completion.prompt_logprobs


def through_the_tiers(engine):
    for flush, tier in [(None, "device"), ("device", "host"), ("all", "storage")]:
        if flush:
            engine.flush_cache(flush)
        yield tier
