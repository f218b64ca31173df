"""Between text and tokens: prompts, chat templates and grammars."""
