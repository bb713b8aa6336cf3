"""Sees a script's replies where AWS's toolkit calls its hooks, and no handler of ours does.

The toolkit has no place for that. AWS's last image has its 2.0.25, so its insides will not change.
"""

from __future__ import annotations

import sys
from typing import Any

from ..errors import BadRequest
from ..models.script_request import answering


def check_its_replies() -> None:
    """Does nothing in any other process."""
    if not (module := sys.modules.get("sagemaker_inference.transformer")):
        return
    run = module.Transformer._run_handler_function

    def checked(self: Any, hook: Any, *arguments: Any) -> Any:
        if hook is not self._transform_fn:
            return run(self, hook, *arguments)
        given = self._context.request_processor[0].get_request_properties()
        try:
            with answering(
                arguments[1] or b"", {k.lower(): v for k, v in given.items()}
            ) as request:
                reply = run(self, hook, *arguments)
                request.check(reply[0] if isinstance(reply, tuple) else reply)
                return reply
        except BadRequest as error:  # which it would report as a 500
            text = str(error).encode("ascii", "replace").decode()  # on any other, it hangs
            kind = type(error).__name__
            raise module.GenericInferenceToolkitError(error.status, text, kind) from None

    module.Transformer._run_handler_function = checked
