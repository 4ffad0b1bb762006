"""Weight formats: their layouts, decoders and quantisers."""
