"""The values of `option_layout`, and the prompts that a saved processor may name."""

from .base import Isolated, Sequential
from .biencoder import BiEncoder
from .letters import Letters, LettersPrompt
from .likelihood import Likelihood, LikelihoodPrompt
from .passages import PassagePrompt, Passages
from .prompts import KevPrompt, Prompt, SentencePrompt

LAYOUTS = {layout.name: layout for layout in (Sequential, Isolated, BiEncoder, Passages, Likelihood, Letters)}
PROMPTS = {
    prompt.name: prompt
    for prompt in (Prompt, SentencePrompt, KevPrompt, LikelihoodPrompt, LettersPrompt, PassagePrompt)
}
