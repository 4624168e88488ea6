"""Answers what the tokenizer alone can answer."""

from baton_contract.worker_pb2 import GenerateEvent, Question, Response, TokenIds, TokenizerInfo
from baton_worker.engine.prompts import Prompts, in_turn
from baton_worker.engine.refusal import Refused


async def reply_to(question: Question, prompts: Prompts) -> GenerateEvent:
    try:
        return GenerateEvent(response=await in_turn(respond, question, prompts))
    except Refused as refused:
        return GenerateEvent(refusal=refused.refusal)


def respond(question: Question, prompts: Prompts) -> Response:
    """Raises Refused."""
    vocabulary = prompts.tokenizer.vocabulary
    match question.WhichOneof("question"):
        case "tokenize":
            return Response(token_ids=TokenIds(ids=prompts.tokenize(question.tokenize)))
        case "detokenize":
            return Response(text=prompts.detokenize(question.detokenize.ids))
        case "tokenizer_info":
            info = TokenizerInfo(
                named_tokens=vocabulary.named,
                chat_template=vocabulary.chat_template or "",
                vocabulary_size=vocabulary.size,
                context_tokens=prompts.context_tokens,
            )
            return Response(tokenizer_info=info)
    raise Refused("This model makes text, not embeddings. Deploy an embedding model.", param="model")
