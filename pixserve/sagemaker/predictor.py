"""Calls an endpoint: a PIL image in, a PIL image out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from PIL import Image

from ..client.payloads import (
    ANY_IMAGE,
    ImageLike,
    as_body,
    as_image,
    image_options,
    media_type,
    one_frame,
    with_keywords,
)
from ..handlers.blobs import sniff
from ..handlers.errors import SettingsError
from ..handlers.images.encode import MEDIA_TYPES
from .endpoint import Endpoint, Invocation, admit_body
from .hosting import LARGEST_BODY

if TYPE_CHECKING:
    from .remote import RemoteEndpoint


class ImageSerializer:
    """As the SageMaker SDK expects one to be."""

    CONTENT_TYPE = ANY_IMAGE

    def serialize(self, image: ImageLike) -> bytes:
        return as_body(image)


class Predictor:
    """`Predictor(name)` calls an existing endpoint. It is also a `predictor_cls` for SDK v2."""

    def __init__(
        self,
        endpoint_name: str,
        sagemaker_session: Any = None,
        *,
        region: str | None = None,
        component_name: str | None = None,
    ) -> None:
        from ..aws import Aws
        from .remote import RemoteEndpoint

        aws = Aws(region, sagemaker_session.boto_session if sagemaker_session else None)
        self.endpoint: Endpoint = RemoteEndpoint(endpoint_name, aws, component_name)
        self.sagemaker_session = sagemaker_session

    @classmethod
    def of(cls, endpoint: Endpoint) -> Predictor:
        predictor = cls.__new__(cls)
        predictor.endpoint, predictor.sagemaker_session = endpoint, None
        return predictor

    def __repr__(self) -> str:
        return f"Predictor({self.endpoint_name!r})"

    @property
    def endpoint_name(self) -> str:
        return self.endpoint.name

    def predict(
        self,
        image: ImageLike,
        *,
        format: str | None = None,
        quality: int | None = None,
        max_side: int | None = None,
        target_model: str | None = None,
        **inputs: Any,
    ) -> Image.Image:
        """Takes a PIL image, an array, or a file as a path, bytes or an open file.

        `format` and `quality` say how the reply travels. `max_side` shrinks the input. Other
        keywords are the model's further inputs, as in `mask="mask.png"`, or other options.
        """
        given: dict[str, object] = {"format": format, "quality": quality, "max_side": max_side}
        options = image_options(given)
        image = one_frame(image, format, inputs)
        body = with_keywords(image, inputs, options.max_side, LARGEST_BODY[self.endpoint.kind])
        chosen = {key: f"{key}={getattr(options, key)}" for key in given if given[key]}
        # AWS's Ray Serve image drops custom attributes, and passes Accept on.
        parameters = [text for key, text in chosen.items() if key != "format"]
        reply = self.invoke(
            body,
            content_type=media_type(body),
            accept=";".join([MEDIA_TYPES[options.format], *parameters]),
            attributes=",".join(chosen.values()),
            target_model=target_model,
        )
        return as_image(reply)

    __call__ = predict

    def invoke(
        self,
        body: bytes,
        *,
        content_type: str = "application/octet-stream",
        accept: str = "*/*",
        attributes: str = "",
        target_model: str | None = None,
    ) -> bytes:
        """Bytes in and out, for a script's own payloads or a reply's exact file."""
        admit_body(len(body), self.endpoint.kind)
        return self.endpoint.invoke(
            Invocation(body, content_type, accept, attributes, target_model)
        )

    def delete(self) -> None:
        """Does what `pixserve delete` does. A local endpoint stops."""
        self.endpoint.delete()

    # The rest is what SDK v2, its AsyncPredictor and its users expect of a predictor.

    serializer: Any = ImageSerializer()
    deserializer: Any = None
    accept = ("image/png",)

    def delete_endpoint(self, delete_endpoint_config: bool = True) -> None:
        """With an SDK session, what the SDK's method does. Without one, `delete`."""
        if self.sagemaker_session:
            self._made_by_the_sdk().delete_endpoint(delete_endpoint_config)
        else:
            self.delete()

    def delete_model(self) -> None:
        self._made_by_the_sdk().delete_models()

    def _made_by_the_sdk(self) -> RemoteEndpoint:
        if not self.sagemaker_session:
            raise SettingsError("This is for the SDK's endpoints. `delete` removes the model too.")
        return self.endpoint  # type: ignore[return-value]

    def _handle_response(self, response: dict[str, Any]) -> Image.Image | str:
        # The SDK passes failures through here too, and wants their text for its own exception.
        body = response["Body"].read()
        return as_image(body) if sniff.image_format(body[:4096]) else body.decode(errors="replace")
