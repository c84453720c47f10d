"""A bundle is a folder of files with a manifest that hashes them and names the model they serve."""

from leadout.bundles.folder import Bundle, read_bundle, write_bundle
from leadout.bundles.manifest import Artifact, Manifest

__all__ = ["Artifact", "Bundle", "Manifest", "read_bundle", "write_bundle"]
