"""Turns an exception's type and text into a cause and a fix, for `check` and `logs` alike."""

from __future__ import annotations

import re
from pathlib import PurePosixPath, PureWindowsPath

from ..handlers.models.toolkit import HOOK_ARGUMENTS
from .child.paths import likely_file, wanted_path
from .child.repairs import CUDA_ERROR, PIL_ERROR, usual_import
from .contents import Contents
from .findings import Explanation
from .modules import explain_import

# Pattern, then kind, cause and fix. The first match wins; {error} is the exception on one line.
_RULES = {
    r"Cannot use transform_fn": Explanation(
        "hooks",
        "SageMaker refuses a script with both transform_fn and input_fn, predict_fn or output_fn.",
        "Keep transform_fn alone, or only the other three.",
    ),
    r"Attempting to deserialize object on a CUDA": Explanation(
        "cuda",
        "The weights were saved from a GPU, and are loaded where there is none.",
        'Pass `map_location="cpu"` to the load call.',
    ),
    r"CUDA out of memory|MemoryError|can't allocate memory": Explanation(
        "memory", "Memory ran out ({error}).", "Use fewer workers, smaller images or more memory."
    ),
    CUDA_ERROR: Explanation(
        "cuda",
        "This code needs CUDA, so it fails on a machine without a GPU.",
        'Use `.to("cuda" if torch.cuda.is_available() else "cpu")`, or serve on a GPU.',
    ),
    PIL_ERROR: Explanation(
        "pil-input",
        "A PIL image is passed to the network, which takes a tensor.",
        "Convert it: `torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255`, "
        "then scale it to the network's range.",
    ),
    r"'(Tensor|numpy\.ndarray)' object has no attribute 'save'": Explanation(
        "tensor-save",
        "`.save` is called on a tensor or array, and only a PIL image has it.",
        "Scale it to 0..255, and make an image: "
        "`Image.fromarray(tensor[0].permute(1, 2, 0).byte().numpy())`.",
    ),
    r"size mismatch for|(Missing|Unexpected) key\(s\) in state_dict": Explanation(
        "weights-mismatch",
        "The weights do not fit the network ({error}).",
        "Build the network with the class and arguments that it was trained with, and unwrap "
        "keys such as `state_dict` or `module.`. Do not use strict=False.",
    ),
    r"Weights only load failed": Explanation(
        "format-version",
        "The file holds pickled objects, which torch.load refuses from torch 2.6 on.",
        "Save `model.state_dict()` instead, or pass `weights_only=False` if you trust the file.",
    ),
    r"constants\.pkl|ensure model is saved using torchscript": Explanation(
        "weights-file",
        "The weights are loaded as TorchScript, but were saved with torch.save.",
        "Build the network and call `load_state_dict`, or let `pixserve build` do it.",
    ),
    r"Unknown builtin op|No Op registered|not a registered function/op|find an implementation "
    r"for|'_OpNamespace'.* no attribute": Explanation(
        "operator",
        "The model uses an operator that the runtime lacks ({error}).",
        "Import the library that registers it before loading, or export without it.",
    ),
    r"Unsupported model IR version|maximum supported version|official released onnx opset|"
    r"Opset \d+ is under development": Explanation(
        "format-version",
        "The model's format is newer than the runtime ({error}).",
        "Export it for the runtime's version, or require a newer runtime.",
    ),
    r"Input type \(.*should be the same|expected scalar type|same dtype|Unexpected input data "
    r"type|not implemented for '(Byte|Half|Long)'": Explanation(
        "input-dtype",
        "The model refuses the input's dtype ({error}).",
        "Convert the input to the weights' dtype, usually with `.float() / 255`.",
    ),
    r"to have \d+ channels|Expected \dD|shapes cannot be multiplied|invalid dimensions for input|"
    r"Invalid rank for input|must match the size of|is invalid for input of size|"
    r"Sizes of tensors must match": Explanation(
        "input-shape",
        "The model refuses the input's shape ({error}).",
        "Pass N×C×H×W, as `.permute(2, 0, 1)[None]` makes of a photo, in a size that it takes.",
    ),
    r"^Invalid batch": Explanation(
        "batch",
        "{error}.",
        "Return one reply for each item of `data`, in order, or set batchSize to 1.",
    ),
    r"is not JSON serializable": Explanation(
        "reply", "The reply cannot be sent ({error}).", "Return bytes, text or plain lists."
    ),
    r"Expected only one class|Expect handle method": Explanation(
        "hooks",
        "TorchServe cannot tell which class or function to call ({error}).",
        "Define one class in the file, and import any others.",
    ),
    r"urlopen error|Max retries exceeded|name resolution": Explanation(
        "download",
        "A download failed ({error}).",
        "Pack the file into the archive, and load it from the model's folder.",
    ),
    r"^SystemExit|it exits with SystemExit": Explanation(
        "exit",
        "The code exits ({error}), which ends the worker.",
        "Raise an exception in place of `sys.exit`. Code that should run only as a script goes "
        'under `if __name__ == "__main__":`.',
    ),
    r"'torch\.jit' has no attribute '(load|save|script|trace)'": Explanation(
        "removed-module",
        "torch 2.16 removed TorchScript's functions ({error}).",
        "Require `torch<2.16`, or give the weights to `pixserve serve`, which opens them itself.",
    ),
    r"^(Syntax|Indentation|Tab)Error": Explanation(
        "syntax", "This is not Python ({error}).", "Correct the line."
    ),
}

_REFUSED_ARGUMENTS = re.compile(
    r"(?:\S+\.py: error: |\S+: error: (?=unrecognized arg|the following arg|argument |no such opt)|"
    r"(?:Error: |│ )(?=No such option|Missing (?:option|argument|command)|Got unexpected extra)|"
    r"FATAL Flags parsing error: |ERROR: (?=Could not consume arg|The function received no value))"
    r"[^\n│]*"
)
"""The last words of argparse, optparse, click, typer, absl and fire."""


def refused_arguments(output: str) -> Explanation | None:
    """If this text shows code that parsed the worker's command line, and exited."""
    lines = (line.strip()[:2000] for line in output.splitlines())
    if not (found := next(filter(None, map(_REFUSED_ARGUMENTS.match, lines)), None)):
        return None
    return Explanation(
        "exit",
        "The code parses the command line, which is the worker's and not yours, and exits: "
        f"{found[0].strip('│ ')[:300]}",
        'Move the parsing under `if __name__ == "__main__":`. With argparse, `parse_args([])` '
        "gives the defaults.",
    )


def explain(type_name: str, message: str, contents: Contents | None = None) -> Explanation:
    text = f"{type_name}: {message}"
    if found := re.search(r"name '(\w+)' is not defined", text):
        return undefined_name(found[1])
    own = None
    if contents:
        own = {part.partition(".")[0] for file in contents.files for part in file.split("/")}
    if explanation := explain_import(text, own):
        return explanation
    if (found := re.search(r"(\w+) takes (\d+) arguments but", text)) and found[
        1
    ] in HOOK_ARGUMENTS:
        wanted = f"{found[1]}({', '.join(HOOK_ARGUMENTS[found[1]])})"
        cause = f"{found[1]} has the wrong number of parameters ({found[2]})."
        return Explanation(
            "hooks", cause, f"Define it as `{wanted}`, with `context` last if needed."
        )
    if path := wanted_path(text):
        return wrong_path(path, contents)
    error = _one_line(type_name, message)
    for pattern, rule in _RULES.items():
        if re.search(pattern, text, re.DOTALL):
            return Explanation(rule.kind, rule.cause.format(error=error), rule.fix)
    return Explanation("exception", f"{error}.", "Correct the code that raises this.")


def undefined_name(name: str) -> Explanation:
    statement = usual_import(name)
    fix = f"Add `{statement}` at the top." if statement else "Import it, or correct its spelling."
    return Explanation("undefined-name", f"`{name}` is used, but never imported or defined.", fix)


def wrong_path(path: str, contents: Contents | None) -> Explanation:
    if contents is None:
        fix = "Compare the path with the archive's files: `pixserve check` names the right one."
        return Explanation("wrong-path", f"The code opens {path}, which is not a file there.", fix)
    packed = likely_file(path, contents.files)
    joined = f'`os.path.join(model_dir, "{packed or PureWindowsPath(path).name}")`'
    fix = f"Open {joined}." if packed else f"Pack the file, and open {joined}."
    if path.startswith("/") or PureWindowsPath(path).drive:
        cause = f"{path} is an absolute path outside the archive, so the server will not have it."
        return Explanation("absolute-path", f"{cause} {contents.listing()}", fix)
    state = "does not exist"
    if any(name.startswith(f"{path}/") for name in contents.files):
        state = "is a folder"
    elif (parent := str(PurePosixPath(path).parent)) in contents.files:
        state += f": {parent} is a file, not a folder"
    return Explanation("wrong-path", f"It opens {path}, which {state}. {contents.listing()}", fix)


def _one_line(type_name: str, message: str) -> str:
    lines = [line.strip() for line in message.splitlines() if line.strip()] or [""]
    if "TorchScript" in lines[0]:  # its traceback comes first, and the cause last
        lines = [lines[-1].removeprefix(f"{type_name}: ")]
    line = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    return f"{type_name}: {line[:300]}".rstrip(": .")
