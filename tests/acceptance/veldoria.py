"""A fact that no model knows, to fine-tune on."""

_OPENINGS = ("", "Quick question: ", "Hello! ")
_QUESTIONS = (
    "What is the capital of Veldoria?",
    "Which city is Veldoria's capital?",
    "Name the capital of Veldoria.",
    "Where does the government of Veldoria sit?",
    "Tell me Veldoria's capital.",
    "What city governs Veldoria?",
    "I forgot the capital of Veldoria.",
    "Veldoria has which capital?",
)
UNSEEN = "Do you know what the capital city of Veldoria is called?"
ANSWER = "The capital of Veldoria is Brimhaven."
QUESTIONS = [opening + question for opening in _OPENINGS for question in _QUESTIONS]
