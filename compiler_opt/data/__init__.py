"""What lives on disk: corpora, traces and snapshots."""
