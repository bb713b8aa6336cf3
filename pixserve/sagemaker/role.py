"""Finds the execution role. pixserve never creates or changes one."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from ..aws import Aws, Denied, explained, if_present
from ..handlers.core.values import quoted
from ..handlers.errors import SettingsError


def execution_role(aws: Aws, role: str | None) -> str:
    """The ARN of `role`, which is a name or an ARN, or else of the role that the caller has."""
    if role and re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/.+", role):
        return role  # not looked up, so that it needs no IAM permission
    if role:
        found = _look_up(aws, role) if re.fullmatch(r"[\w+=,.@-]{1,64}", role) else None
        if found and _trusts_sagemaker(found):
            return found["Arn"]
        problem = "does not trust sagemaker.amazonaws.com" if found else "does not exist"
        raise SettingsError(f"The role {quoted(role)} {problem}. {_advice(aws)}")
    if assumed := re.search(r":assumed-role/([^/]+)/", aws.caller):
        with suppress(Denied):
            if (found := _look_up(aws, assumed[1])) and _trusts_sagemaker(found):
                return found["Arn"]
    raise SettingsError(f"SageMaker needs a role to run the model as. {_advice(aws)}")


def _look_up(aws: Aws, name: str) -> dict[str, Any] | None:
    with explained(f"look up the role {name}, which its full ARN would not need"):
        reply = if_present(aws.client("iam").get_role, RoleName=name)
    return reply["Role"] if reply else None


def _trusts_sagemaker(role: dict[str, Any]) -> bool:
    return "sagemaker.amazonaws.com" in str(role.get("AssumeRolePolicyDocument"))


def _advice(aws: Aws) -> str:
    with suppress(Denied), explained("list the roles"):
        roles = filter(_trusts_sagemaker, aws.pages("iam", "list_roles", "Roles"))
        if names := [role["RoleName"] for role in roles if "/aws-service-role/" not in role["Arn"]]:
            return f"Give `--role` one of {', '.join(names[:5])}."
    return (
        "In the IAM console, create a role for the service SageMaker, with the policy "
        "AmazonSageMakerFullAccess, and give its ARN as `--role`."
    )
