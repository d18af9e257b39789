"""Decode rate with and without speculation, in turn, on rewriting and on open-ended text."""

import argparse
from contextlib import ExitStack
from statistics import median

from qiln import LLM, Sampling

LETTER = (
    "Dear residents, the lift in the north stairwell will be out of servise from Monday to "
    "Thursday next week, while its cables are replaced. Anyone who cannot manage the stairs should "
    "tell the caretaker by Friday, so that we can arrange help with shoping and rubbish. The work "
    "starts at eight each morning and ends at five. It will be noisy on Tuesday, when the old "
    "motor is taken out through the roof. Please keep the courtyard clear that day, becuase the "
    "crane needs all of it. Bicycles can be left in the cellar, where we have put up a second "
    "rack. We are sorry for the trouble, and we thank you for your patience."
)
CODE = '''def summarise(orders, minimum=0):
    """Adds up the orders of each customer, leaving out the small ones."""
    totals = {}
    for order in orders:
        if order["amount"] < minimum:
            continue
        customer = order["customer"].strip().lower()
        totals[customer] = totals.get(customer, 0) + order["amount"]
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [{"customer": name, "total": round(total, 2)} for name, total in ranked]
'''
TASKS = {
    "rewrite: spelling": f"Correct the spelling in this letter and write it out again.\n\n{LETTER}",
    "rewrite: code": f"Rename the variable totals to sums in this code.\n\n```python\n{CODE}```",
    "open: story": "Write a long story about a lighthouse keeper who finds a map.",
    "open: explanation": "Explain in detail why the seasons change.",
}


def compare(plain, guessing, task, sampling, rounds):
    messages, ratios, rates = [{"role": "user", "content": task}], [], []
    before = guessing.stats()
    for round_ in range(rounds):
        order = (plain, guessing) if round_ % 2 else (guessing, plain)
        results = {llm: llm.chat(messages, sampling) for llm in order}
        assert results[plain].token_ids == results[guessing].token_ids
        rates.append(results[plain].timings.decode_rate)
        ratios.append(results[guessing].timings.decode_rate / rates[-1])
    after = guessing.stats()
    drafted = (after.drafted_tokens - before.drafted_tokens) // rounds
    accepted = (after.accepted_tokens - before.accepted_tokens) // rounds
    return (
        f"{median(ratios):.2f}x of {median(rates):.0f} tokens/s; "
        f"{len(results[plain].token_ids)} tokens, {accepted} of {drafted} guesses right"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--speculate", nargs="+", default=["lookup", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--temperature", type=float, default=0)
    args = parser.parse_args()
    sampling = Sampling(max_tokens=args.max_tokens, temperature=args.temperature, seed=0)
    with ExitStack() as opened:
        plain = opened.enter_context(LLM(args.model, threads=args.threads))
        for speculate in args.speculate:
            llm = opened.enter_context(LLM(args.model, threads=args.threads, speculate=speculate))
            print(f"speculate={speculate}")
            for name, task in TASKS.items():
                print(f"  {name:<20}{compare(plain, llm, task, sampling, args.rounds)}", flush=True)


if __name__ == "__main__":
    main()
