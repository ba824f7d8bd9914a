import time
from pathlib import Path
from typing import Any

import click

from shardplan.cli.options import PATH, backend_option, json_option


def _ids(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    words = text.strip("[] ").replace(",", " ").split()
    return [click.IntRange(0, 2**31)(word, param, ctx) for word in words]


@click.command("generate")
@click.argument("plan", type=PATH)
@click.option("--ids", metavar="ID,...", callback=_ids, help="The prompt as token ids.")
@click.option("--prompt", metavar="TEXT", help="The prompt as text. It needs --tokenizer.")
@click.option("--tokenizer", type=PATH, metavar="tokenizer.json", help="For text in and out.")
@click.option("--inputs", type=PATH, metavar="IN.npz", help="Other inputs, such as audio features.")
@click.option("--new-tokens", type=int, default=32, metavar="N", help="Default: 32.")
@click.option("--end-token", type=int, multiple=True, metavar="ID", help="Stop at it. Repeat it.")
@click.option("--lean", is_flag=True, help="Hold memory to the plan's figure, at a cost in time.")
@backend_option
@json_option
def command(
    plan: Path,
    ids: list[int] | None,
    prompt: str | None,
    tokenizer: Path | None,
    inputs: Path | None,
    new_tokens: int,
    end_token: tuple[int, ...],
    lean: bool,
    backend: str,
    as_json: bool,
) -> None:
    """Serve a placed or sharded decoder, and print the tokens that follow a prompt."""
    from shardplan.api.session import Session
    from shardplan.cli.display import print_json
    from shardplan.formats.arrays import given_arrays
    from shardplan.formats.tokenizer import TextStream, read_tokenizer
    from shardplan.runtime.backends import owns_output

    prints = owns_output(backend)
    if prompt is not None and (tokenizer is None or ids is not None):
        raise click.UsageError("--prompt needs --tokenizer, and takes the place of --ids")
    if prompt is None and ids is None and inputs is None:
        raise click.UsageError("give the prompt as --ids, --prompt or --inputs")
    words = read_tokenizer(tokenizer) if tokenizer else None
    others: dict[str, Any] = dict(given_arrays(inputs) or {})
    given = others.pop("input_ids", None)
    if words and prompt is not None:
        ids = list(words.encode(prompt).ids)
    stream = TextStream(words)
    times: list[float] = []

    def show(step: Any) -> None:
        times.append(time.perf_counter())
        piece = stream.add(int(step[0]))
        if prints and not as_json:
            click.echo(piece, nl=False)

    with Session(plan, backend, lean=lean) as session:
        tokens = session.generate(
            given if ids is None else ids, new_tokens, end_token=end_token, on_token=show, **others
        )
        memory = session.memory()
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    if prints and as_json:
        text = {"text": stream.text} if words else {}
        figures = {"tokens_per_second": rate, "memory": memory, "notes": session.notes}
        print_json({"tokens": tokens.tolist(), **text, **figures})
    elif prints:
        click.echo(stream.rest())
        for row in tokens[1:].tolist():
            click.echo(words.decode(row) if words else ",".join(map(str, row)))
        if rate:
            click.echo(f"measured: {rate:,.1f} tokens/s after the first", err=True)
