"""Images that have been found and labelled, and are not yet decoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedtail.data.cache import remembered
from fedtail.data.dataset import Dataset
from fedtail.data.read.images.decode import Pictures, common_form, decode, survey
from fedtail.data.read.reading import Reading
from fedtail.data.read.user_files import UserFile


@dataclass(frozen=True)
class LabelledImages:
    pictures: Pictures
    #: Keywords for the `Dataset`, with the labels among them.
    fields: Mapping[str, Any]
    notices: Sequence[str]
    #: The files that it is made from. Without any, it is not cached.
    files: Sequence[UserFile] = ()

    @classmethod
    def of_files(
        cls, files: Sequence[UserFile], fields: Mapping[str, Any], notices: Sequence[str]
    ) -> "LabelledImages":
        return cls(lambda: ((f, f.read()) for f in files), fields, notices, files)

    def read(self, wanted: Reading) -> Dataset:
        def read() -> Dataset:
            form = wanted.like or common_form([survey(self.pictures)], wanted)
            images, notices = decode(self.pictures, len(self.fields["labels"]), form)
            notices = [*self.notices, *notices]
            return Dataset("image", images, notices=notices, white=form.white, **self.fields)

        if not (wanted.cached and self.files):
            return read()
        digests = [file.digest() for file in self.files]
        return remembered(["images", digests, wanted.identity(), self.notices], read)
