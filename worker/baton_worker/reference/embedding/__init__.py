"""sentence-transformers models of the BERT family, in float32."""
