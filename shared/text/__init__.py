"""Everything between text and tokens: tokenizers, chat templates, grammars and parsers."""
