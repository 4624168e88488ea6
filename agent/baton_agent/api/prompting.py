"""Completes a conversation with what takes waiting for: its files' text, and the model's template."""

from starlette.requests import Request

from baton_agent.api.attachments import Documents
from baton_agent.api.bodies import MAX_BODY_BYTES
from baton_agent.api.caller import caller_of
from baton_agent.api.conversation import Talk
from baton_agent.api.dispatch import Dispatcher, while_connected
from baton_agent.api.errors import ApiError
from baton_contract.worker_pb2 import Conversation, Question, TokenizerInfo, TokenizerInfoRequest

MAX_FILES = 16
# Files by id could otherwise make a small body into a prompt of any size.
MAX_TEXT_BYTES = MAX_BODY_BYTES


class Prompter:
    def __init__(self, dispatcher: Dispatcher, documents: Documents | None) -> None:
        self._dispatcher = dispatcher
        self._documents = documents

    async def conversation(self, http: Request, model: str, talk: Talk) -> Conversation:
        template = (await self.tokenizer_info(http, model)).chat_template if talk.effort else ""
        texts = await while_connected(http.receive, self._texts(http, talk)) if talk.attachments else {}
        return talk.for_worker(texts, template)

    async def tokenizer_info(self, http: Request, model: str | None) -> TokenizerInfo:
        question = Question(tokenizer_info=TokenizerInfoRequest())
        return (await self._dispatcher.ask(http, model, question)).tokenizer_info

    async def _texts(self, http: Request, talk: Talk) -> dict[str, str]:
        if extra := talk.attachments[MAX_FILES:]:
            raise ApiError(400, f"{extra[0].param}: a request can have {MAX_FILES} files.", param=extra[0].param)
        texts, size = {}, 0
        for attachment in talk.attachments:
            if self._documents is None:
                raise ApiError(400, "This node reads no files.", param=attachment.param)
            texts[attachment.param] = text = await self._documents.text(attachment, caller_of(http))
            if (size := size + len(text.encode())) > MAX_TEXT_BYTES:
                message = f"The files' text is over the limit of {MAX_TEXT_BYTES // 2**20} MiB. Send fewer files."
                raise ApiError(413, message, param=attachment.param, code="body_too_large")
        return texts
