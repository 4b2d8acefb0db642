"""The built-in strategies. They use nothing that a custom one cannot."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeAlias, cast

from ditto_trio._support.canonical import canonical_json
from ditto_trio._support.messages import parse_json, text_of
from ditto_trio._support.rules import Rule, settings_of
from ditto_trio._support.settings import Strategies
from ditto_trio.contracts import JsonValue, Message

from ._checks import require
from ._contracts import InferError
from ._judging import TEXT, object_schema
from ._reasoning_contracts import Candidate, Strategy
from ._trajectory import Trajectory

StrategyFunction: TypeAlias = Callable[[Trajectory], Awaitable[Message]]

_BEGIN = "Work out the first part of the solution, step by step. Be brief, and do not answer yet."
_GO_ON = "Check the work so far, mend any mistake, and take it one step further. Be brief."
_ANSWER = "Now give the final answer to the original request, complete in itself."
_CONTRIBUTE = "Briefly add something that a complete answer needs: a fact, a check or a correction."
_SOLVE = (
    "Solve this on your own. Reply with a JSON object: solutionSummary says how in one sentence, and answer "
    "holds only the final answer, in its shortest form."
)
# The summary only makes the model think before it answers, so a ballot without one counts.
_BALLOT = object_schema(
    solutionSummary=TEXT | {"default": ""}, answer={"anyOf": [TEXT, {"type": "number"}]}
) | {"required": ["answer"]}


def _ask(instruction: str, branch: int = 0, breadth: int = 1) -> Message:
    apart = f" This is attempt {branch + 1} of {breadth}: take an approach of its own." if breadth > 1 else ""
    return Message(role="user", content=instruction + apart)


async def chain(trajectory: Trajectory, *, rounds: int) -> Message:
    """Hold one growing conversation, whose last round asks for the answer."""
    conversation = list(trajectory.messages)
    for round in range(rounds):
        conversation.append(_ask(_ANSWER if round == rounds - 1 else _GO_ON if round else _BEGIN))
        conversation.append((await trajectory.sample(conversation)).message)
    return conversation[-1]


async def tree(trajectory: Trajectory, *, breadth: int, depth: int, beam_width: int) -> Message:
    """At each level, extend every kept line of thought in several ways, and keep the best."""
    beam = [trajectory.messages]
    for level in range(depth):
        last = level == depth - 1
        prompts = {
            f"{level}:{parent}:{branch}": (
                *line,
                _ask(_ANSWER if last else _GO_ON if level else _BEGIN, branch, breadth),
            )
            for parent, line in enumerate(beam)
            for branch in range(breadth)
        }
        replies = await trajectory.sample_all(prompts.values())
        thoughts = {id: reply.message for id, reply in zip(prompts, replies, strict=True)}
        decision = await trajectory.deliberate(
            [Candidate(id=id, result=thought) for id, thought in thoughts.items()],
            select_count=1 if last else min(beam_width, len(thoughts)),
        )
        beam = [(*prompts[id], thoughts[id]) for id in decision.selected_candidate_ids or ()]
    return beam[0][-1]


async def graph(trajectory: Trajectory, *, breadth: int, depth: int) -> Message:
    """In each layer, gather contributions and merge them into the draft that seeds the next."""
    draft: list[Message] = []
    for layer in range(depth):
        replies = await trajectory.sample_all(
            [*trajectory.messages, *draft, _ask(_CONTRIBUTE, branch, breadth)] for branch in range(breadth)
        )
        candidates = [Candidate(id=f"{layer}:{n}", result=reply.message) for n, reply in enumerate(replies)]
        # The draft is merged again, or each layer would forget the one before.
        candidates += [Candidate(id="draft", result=message) for message in draft]
        draft = [(await trajectory.deliberate(candidates, mode="merge")).result]
    return draft[0]


async def vote(trajectory: Trajectory, *, candidates: int) -> Message:
    """Solve the problem several times, and take the most common answer."""
    prompt = [*trajectory.messages, _ask(_SOLVE)]
    replies = await trajectory.sample_all([prompt] * candidates, output_schema=_BALLOT)
    answers = [text_of(reply.value["answer"]) for reply in replies]
    ballots = [_normal_form(answer) for answer in answers]
    (winner, votes), *others = Counter(ballots).most_common(2)
    if others and others[0][1] == votes:
        raise InferError(
            f"No answer won: the leaders have {votes} of {candidates} votes each. Try more candidates.",
            code="NO_CONSENSUS",
        )
    await trajectory.step("decision", summary=f"{votes} of {candidates} solutions agree.")
    return Message(role="assistant", content=answers[ballots.index(winner)])


def _normal_form(answer: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", answer).split())
    try:
        return canonical_json(parse_json(text))
    except ValueError:
        return text


BUILT_IN: dict[str, Callable[..., Awaitable[Message]]] = {
    "cot": chain,
    "long-cot": chain,
    "tot": tree,
    "got": graph,
    "self-consistency": vote,
}


def built_in(strategy: Strategy, configured: Strategies) -> StrategyFunction:
    """Give a built-in strategy with its options, which follow the rules that they have in `ditto.yaml`."""
    defaults = getattr(configured, strategy.name.replace("-", "_"))
    settings = {
        setting.key: (name, cast(Rule, setting.rule)) for name, setting in settings_of(type(defaults)).items()
    }
    options: dict[str, JsonValue] = dict(vars(defaults))
    for key, value in (strategy.options or {}).items():
        require(key in settings, f"{strategy.name} has no option {key!r}; it has {', '.join(settings)}")
        name, rule = settings[key]
        require(rule.accepts(value), f"strategy.options.{key} must be {rule.expects}")
        options[name] = value
    return functools.partial(BUILT_IN[strategy.name], **options)
