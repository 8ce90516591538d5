"""Converts image layouts and a prompt's images to and from their protos."""

from dataclasses import asdict, fields

from trunkline_protos.images.layout import ImageLayout
from trunkline_protos.images.prompt import PromptImage
from trunkline_protos.v1 import worker_pb2


def layout_to_proto(layout: ImageLayout) -> worker_pb2.ImageLayout:
    return worker_pb2.ImageLayout(**asdict(layout))


def layout_from_proto(message: worker_pb2.ImageLayout) -> ImageLayout:
    return ImageLayout(**{each.name: getattr(message, each.name) for each in fields(ImageLayout)})


def image_to_proto(image: PromptImage) -> worker_pb2.PromptImage:
    return worker_pb2.PromptImage(**asdict(image))


def image_from_proto(message: worker_pb2.PromptImage) -> PromptImage:
    values = {each.name: getattr(message, each.name) for each in fields(PromptImage)}
    values["layout"] = layout_from_proto(message.layout)
    return PromptImage(**values)
