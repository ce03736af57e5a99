"""Answers from an inference server, as the very tokens that it sampled."""

from typing import Any

from gensocket.producers._language.answer import Answer
from gensocket.producers._language.client import Client
from gensocket.producers._language.decoder import Sampling

Reply = tuple[list[int], list[float], str, bool]
"""Tokens, their log-probabilities, their text, and whether the model finished."""


class Remote:
    """Sends token ids, so that the template and the tokens are those of a local run."""

    def __init__(self, client: Client, model: str, sampling: Sampling, vocabulary: int) -> None:
        self._client, self._top = client, sampling.top_k or vocabulary
        self._options = sampling._asdict() | {"model": model, "top_k": sampling.top_k or -1}
        self._options |= {"min_p": 0, "repetition_penalty": 1}  # Or the server's defaults hold.
        with client.expecting("a list of models"):
            self._is_llama = client.ask("/v1/models")["data"][0].get("owned_by") == "llamacpp"

    def answer(self, prompt: list[int], seed: int, answer: Answer) -> Answer:
        body = self._options | {"prompt": prompt, "seed": seed % 2**31}
        body |= {"stop": answer.stop, "max_tokens": answer.most}
        with self._client.expecting("token ids with their log-probabilities"):
            reply = self._llama_cpp(body, answer) if self._is_llama else self._openai(body)
            tokens, logprobs, text, finished = reply
            goes_on = all(answer.add(*one) for one in zip(tokens, logprobs, strict=True))
        if goes_on and not (finished and tokens):
            raise self._client.error("cut an answer short. Give it a longer context.")
        answer.finished |= goes_on
        # Servers differ in spaces, broken characters and special tokens, but add no letter.
        ours = iter(answer.tokenizer.decode(tokens))
        if not all(letter in ours for letter in text if letter.isalnum()):
            raise self._client.error(
                f"has another tokenizer than {body['model']!r}. Set model to the one it serves."
            )
        return answer

    def _openai(self, body: dict[str, Any]) -> Reply:
        body |= {"logprobs": 0, "return_token_ids": True}
        [choice] = self._client.ask("/v1/completions", body)["choices"]
        logprobs = list(map(float, choice["logprobs"]["token_logprobs"]))
        return choice["token_ids"], logprobs, choice["text"], choice["finish_reason"] == "stop"

    def _llama_cpp(self, body: dict[str, Any], answer: Answer) -> Reply:
        """Its OpenAI route omits the tokens of a stop string, and those that split a character.

        Its own route omits only their log-probabilities, which are then asked for one by one.
        """
        body |= {"samplers": ["temperature", "top_k", "top_p"], "repeat_penalty": 1}
        reply = self._client.ask("/completion", body | {"n_probs": 1, "return_tokens": True})
        tokens, scored = reply["tokens"], reply.get("completion_probabilities", [])

        def is_whole(token: int) -> bool:
            return len(scored) == len(tokens) or "\ufffd" not in answer.tokenizer.decode([token])

        known, logprobs = [one for one in scored if is_whole(one["id"])], []
        for at, token in enumerate(tokens):
            if known and known[0]["id"] == token:
                logprobs.append(known.pop(0)["logprob"])
                continue
            # The likeliest tokens are listed beside a whole one, so an end token is forced.
            again = {"prompt": body["prompt"] + tokens[:at], "max_tokens": 1, "n_probs": self._top}
            again["logit_bias"] = [[min(answer.ends), 1000]]
            [step] = self._client.ask("/completion", again)["completion_probabilities"]
            logprobs.append({one["id"]: one["logprob"] for one in step["top_logprobs"]}[token])
        return tokens, logprobs, reply["content"], reply["stop_type"] in ("eos", "word")
