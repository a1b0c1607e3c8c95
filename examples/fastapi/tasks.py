from collections import Counter

import sooner

app = sooner.App()


@app.task(size=lambda text: len(text))
def count_words(text: str) -> dict[str, int]:
    if not text.split():
        raise sooner.GiveUp("the text has no words")
    return dict(Counter(text.lower().split()).most_common(10))
