"""The name by which the server opens an image."""

from sumfit.encoders.kinds import IMAGE

opened = IMAGE.opened
