"""A server of OpenAI's `/v1/decisions`, through the official client."""

from collections.abc import Sequence
from typing import Any

from jev_dataset.errors import setting
from jev_dataset.io.dialects import decisions
from jev_dataset.records.questions import Question, parse_question
from jev_dataset.records.values import Json

from .journal import Shares
from .remote import RemoteTeacher, RequestFailed, openai_client
from .server import has_too_many, shares_in, worded


class DecisionsTeacher(RemoteTeacher):
    key_variable = "OPENAI_API_KEY"

    def __init__(self, url: str, server_model: str | None = None, concurrency: int = 4) -> None:
        base = url.rstrip("/").removesuffix("/decisions").removesuffix("/v1") + "/v1"
        super().__init__(base, server_model, concurrency)
        self.key += " decisions"
        self._client = openai_client(base, self.api_key)

    def _has_too_many(self, failure: RequestFailed) -> bool:
        return has_too_many(failure)

    def _request(self, state: Json, questions: Sequence[Question]) -> tuple[list[Shares], str | None]:
        import openai

        request = decisions.write(state, [parse_question(question.name, worded(question)) for question in questions])
        request |= {"model": self.server_model} if self.server_model else {}
        try:
            reply: Any = self._client.post("/decisions", body=request, cast_to=object)
            answers = decisions.read_answers(reply["answers"], len(questions))
        except openai.APIConnectionError as error:
            raise RequestFailed(0, str(error)) from None
        except openai.APIStatusError as error:
            advice = f"; name the model with {setting('server_model')}" * (error.param == "model")
            raise RequestFailed(
                404 if advice else error.status_code, f"{error}{advice}", error.response.headers
            ) from None
        except (ValueError, LookupError, TypeError) as error:
            raise RequestFailed(200, f"its reply is not a decision ({error!s:.100})") from None
        return list(map(shares_in, answers, questions)), reply.get("model")
