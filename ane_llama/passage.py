"""A short text for checks that need real language. Simple enough for models trained on children's stories."""

PASSAGE = (
    "One morning a little girl named Anna found a small brown dog sitting by the garden gate. The dog was wet "
    'and cold, so Anna took him into the house and gave him some warm milk. "Where do you live?" she asked. '
    "The dog looked at her and wagged his tail. Anna's mother said that they should look for his owner. They "
    "walked to the park, and then they walked to the shop, but nobody knew the small brown dog. At last they "
    'met an old man with a red hat. The old man was very happy to see the dog. "Thank you, Anna," he said. '
    '"You can come and play with him every day." Anna smiled and waved goodbye to the old man with the red '
    "hat. The next morning the small brown dog was sitting by the garden gate again, and Anna ran out to play."
)
