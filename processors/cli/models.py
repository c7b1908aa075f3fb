"""The commands that take a model. Each function adds the flags of one, and its docstring is the help."""

from argparse import ArgumentParser

from . import flags


def check_backbone(parser: ArgumentParser) -> None:
    """Show how a backbone would be run, and measure that it is exact.

    The error is against each question asked alone, and the leak is how far a question moves when the others change.
    Both are measured in fp32 on the last hidden states, relative to the largest one.
    """
    add = parser.add_argument
    add("name", metavar="NAME", help="a Hub id or a folder")
    flags.add_json(parser)
    flags.add_model(parser)


def predict(parser: ArgumentParser) -> None:
    """Answer records or a table's rows, in their order.

    A .csv, .tsv, .xlsx or .parquet FILE gets the data's own columns, and for each question its answer, its probability
    and whether it needs review. Any other gets one System One response a line.
    """
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("-o", "--output", metavar="FILE", help="default: standard output")
    add("--explain", action="store_true", help="give each answer the passages that it rests on")
    add("--examples", metavar="DATA", help="labelled data; each response gets the three rows most like its text")
    flags.add_shards(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or test")


def evaluate(parser: ArgumentParser) -> None:
    """Score a model, or a file of saved responses, and find a threshold.

    It reports accuracy, NLL, Brier, ECE, F1 for nouls, MAE and RPS for scores, and coverage at an error rate: overall
    and by group, beside the label-frequency baseline, with 95% intervals that resample records.
    """
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a Hub id, a server's URL, or responses")
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--error-rate", type=flags.share, metavar="RATE", help="among automated answers (default: 0.05)")
    add("--compare", metavar="OTHER", help="a second MODEL, for a paired interval of the difference")
    add("--changes", metavar="FILE", help="with --compare, write the rows whose answer differs")
    add("--off-topic", metavar="DATA", help="texts that fit no option: how many are sent to review?")
    add("--report", metavar="HTML", help="write a page with plots, confusion tables and the most confident mistakes")
    add("--resamples", type=int, metavar="N", help="bootstrap samples (default: 200; 0 for no intervals)")
    add("--reorder", type=int, metavar="N", help="records to ask again with reversed options (default: 200)")
    add("--seed", type=int, help="default: 0")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_server(parser)
    flags.add_reading(parser, "the only one, or test")


def calibrate(parser: ArgumentParser) -> None:
    """Fit a temperature on held-out data, and store it with the model."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's folder; with -o, also a Hub id or a backbone")
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("-o", "--output", metavar="DIR", help="save a calibrated copy here, as an untrained backbone needs")
    add("--unfamiliar-rate", type=flags.share, metavar="RATE", help="ordinary texts to review as unfamiliar (0.05)")
    add("--off-topic", metavar="DATA", help="texts that fit no option, to choose that rate by")
    add("--by-type", action="store_true", help="one temperature for each question type")
    add("--error-rate", type=flags.share, metavar="RATE", help="also store each question's safe threshold at this rate")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or validation")


def label(parser: ArgumentParser) -> None:
    """Write a model's probabilities into records as their teacher.

    All else stays as it is. It streams; after a kill, the same command goes on where it stopped.
    """
    add = parser.add_argument
    add("teacher", metavar="MODEL", help="a folder, a Hub id, or a server's URL")
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--only", action="append", metavar="QUESTION", help="answer this question and leave the others; repeatable")
    add(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="a .jsonl, .jsonl.gz or .parquet file, or a folder of parts",
    )
    flags.add_json(parser)
    flags.add_shards(parser)
    flags.add_predictor(parser)
    flags.add_server(parser)
    flags.add_reading(parser, "the only one, or train")


def review(parser: ArgumentParser) -> None:
    """Rank labels that are probably wrong, or records that are worth labelling next."""
    add = parser.add_argument
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--backbone", metavar="NAME", help="an encoder, to check each label against the other records")
    add("--model", metavar="MODEL", help="a trained model, to rank the unlabelled records")
    add("-o", "--output", metavar="FILE", help="a .csv, .xlsx, .parquet or .jsonl file")
    add("--labels", action="append", metavar="FILE", help="an earlier review that was filled in; repeatable")
    add("--limit", type=flags.positive, metavar="N", help="the most rows to keep (default: 10000)")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or train")


def drift(parser: ArgumentParser) -> None:
    """Test whether unlabelled traffic has changed since the model was calibrated.

    The exit status is 1 if it has, and 2 after an error. It also shows groups of unfamiliar texts, to add as classes.
    """
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    add("data", metavar="DATA", help=flags.DATA_HELP)
    add("--report", metavar="HTML", help="write a page with plots")
    flags.add_json(parser)
    flags.add_predictor(parser)
    flags.add_reading(parser, "the only one, or test")


def rename(parser: ArgumentParser) -> None:
    """Give options new names, or merge them, with no training."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    add("names", metavar="NAMES", help="YAML such as 'team: {Fraud: Trust, Cards: Billing}', or a file of it")
    add("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    flags.add_json(parser)
    flags.add_model(parser, weights=False)


def export(parser: ArgumentParser) -> None:
    """Export a model to ONNX, to run without torch, or a letters model to llama.cpp."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    add("-o", "--output", required=True, metavar="OUT", help="a new or empty folder, or with --gguf a file")
    add("--gguf", metavar="FILE", help="what llama.cpp's converter made of the model")
    add("--questions", metavar="YAML", help="the questions to build in (default: the model's own)")
    add("--int8", action="store_true", help="quantise the weights, and count the answers that change")
    add("--data", metavar="DATA", help="check on these states (default: texts made from the questions)")
    flags.add_json(parser)
    flags.add_model(parser, weights=False)


def serve(parser: ArgumentParser) -> None:
    """Answer requests at /v1/systemone and /v1/decisions. If JEV_API_KEY is set, they must bring that key."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model, an export, a sentence encoder or a language model")
    add("--host", help="default: localhost")
    add("--port", type=flags.positive, help="default: 8000")
    flags.add_predictor(parser)


def import_(parser: ArgumentParser) -> None:
    """Turn a Kev or K2-Type checkpoint into a model that the other commands take."""
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder or a Hub id")
    add("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    add("--base", metavar="NAME", help="for Kev: a copy of the base that head.pt names")
    flags.add_json(parser)
    flags.add_model(parser)
