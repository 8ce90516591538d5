"""Steps an engine whose sequences have images, and stands in for the routers that send their files."""

import io
from collections import Counter

from tests.support import engines
from tests.support.vision_models import reference_inputs
from trunkline_protos.images.messages import image_to_proto
from trunkline_protos.images.prompt import PromptImage, image_digest
from trunkline_protos.v1 import worker_pb2
from trunkline_worker.service.images import place_images


def file_of(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


class ImageEngine:
    def __init__(self, folder, load=engines.load, **options):
        self.folder, self.model = folder, load(folder, **options)
        self.engine, self.scheduler = self.model.engine, self.model.engine.scheduler
        self.fetched = Counter()
        self._files = {}

    @property
    def totals(self):
        return self.scheduler.totals.images

    def sequence(self, *parts, max_tokens=6, **sampling):
        """The prompt is transformers' own, for one message of strings and Pillow images."""
        prompt, layout = reference_inputs(self.folder, *parts)["input_ids"][0].tolist(), self.model.images.layout
        positions = [at for at, token in enumerate(prompt) if token == layout.token_id]
        submit = worker_pb2.Submit()
        for pixels in (part for part in parts if not isinstance(part, str)):
            data, count = file_of(pixels), layout.num_tokens(*pixels.size)
            own, positions = positions[:count], positions[count:]
            size = {"width": pixels.width, "height": pixels.height}
            digest = image_digest(data, layout, "")
            image = PromptImage(digest=digest, start=own[0], end=own[-1] + 1, layout=layout, **size)
            self._files[digest] = data, image
            submit.images.append(image_to_proto(image))
        sequence = engines.sequence(prompt, max_tokens, **{"logprobs": 0} | sampling)
        sequence.images = place_images(submit, prompt, self.model.images)
        return sequence

    def send_files(self, _step=None):
        for digest in self.scheduler.images.wanted:
            self.fetched[digest] += 1
            self.scheduler.images.deliver(digest, self.model.images.prepare(*self._files[digest]))

    def run(self, *sequences, **options):
        return engines.run(self.engine, *sequences, **{"before_step": self.send_files, **options})
