"""The tokenize and detokenize routes, which vLLM and SGLang add to OpenAI's API. They run no request."""

from collections.abc import Sequence
from typing import Any

from spillover.cluster.api.http.responses import encoded
from spillover.cluster.api.openai.chat_requests import TokenizeRequest
from spillover.cluster.api.openai.requests import DetokenizeRequest
from spillover.cluster.api.service import Service
from spillover.cluster.inputs import limits
from spillover.cluster.inputs.budget import CallBudget
from spillover.cluster.inputs.chat.model import Conversation
from spillover.cluster.inputs.preprocessor import as_batch
from spillover.cluster.inputs.validation import check_token_ids

Json = dict[str, Any]


async def tokenize(service: Service, body: TokenizeRequest) -> Json:
    preprocessor, context_length = service.preprocessor, service.info.context_length
    spell = preprocessor.require_tokenizer().backend.id_to_token
    prompts: Sequence[str | Conversation] = (
        [await service.run(body.conversation, body.cost())] if body.prompt is None else body.prompts()
    )

    def reply() -> Json:
        budget = CallBudget(context_length, must_fit=False)
        budget.charge_texts(prompts)
        batch = [preprocessor.encode(prompt, body.add_special_tokens, budget) for prompt in prompts]
        columns: Json = {"tokens": list(map(encoded, batch)), "count": list(map(len, batch))}
        if body.return_token_strs:
            columns["token_strs"] = [encoded(list(map(spell, tokens))) for tokens in batch]
        if not isinstance(body.prompt, list):
            columns = {name: column[0] for name, column in columns.items()}
        return columns | {"max_model_len": context_length}

    sizes = (each.size_bytes if isinstance(each, Conversation) else len(each) for each in prompts)
    return await service.run(reply, len(prompts) + sum(sizes) // 2)


async def detokenize(service: Service, body: DetokenizeRequest) -> Json:
    """SGLang answers in `text`, by default without special tokens, and vLLM in `prompt`, with them."""
    tokenizer, info, batch = service.preprocessor.require_tokenizer(), service.info, as_batch(body.tokens)
    if (num_tokens := sum(map(len, batch))) > limits.MAX_DECODED_TOKENS:
        raise limits.too_many("tokens to decode", limits.MAX_DECODED_TOKENS)

    def reply() -> Json:
        budget, texts, prompts = CallBudget(info.context_length), [], []
        for tokens in batch:
            check_token_ids(tokens, "tokens", info.vocab_size)
            texts.append(encoded(budget.decode(tokenizer, tokens, skip_special_tokens=body.skip_special_tokens)))
            prompts.append(encoded(budget.decode(tokenizer, tokens, skip_special_tokens=False)))
        return {"text": texts, "prompt": prompts} if batch is body.tokens else {"text": texts[0], "prompt": prompts[0]}

    return await service.run(reply, 16 * len(batch) + num_tokens)
