"""The text that `qgemm compare` feeds to a model: eight topics, about sixty words on each."""

EVAL_TEXT = (
    "The tide comes in twice a day because the Moon pulls harder on the near side of the Earth "
    "than on the far side. The Sun does the same, though more weakly. When the two line up, at "
    "new moon and at full moon, the water rises higher and falls lower than usual, and sailors "
    "have to plan their way out of the harbour with care.",
    "To make a simple loaf of bread, mix flour, water, salt and a little yeast in a large bowl. "
    "Knead the dough until it is smooth, then cover it and leave it in a warm place for two "
    "hours. When it has doubled in size, shape it, let it rise once more, and bake it in a hot "
    "oven until the crust is brown.",
    "Maria missed the last train by less than a minute. She stood on the empty platform and "
    "watched its red lights disappear around the bend. It had started to rain, her phone was "
    "almost dead, and the only cafe in the village had closed at six. With a sigh she picked up "
    "her bag and began the long walk to her sister's house.",
    "A hash table stores each value in a slot that is computed from its key, so looking it up "
    "takes about the same time however large the table grows. Two keys will sometimes land in "
    "the same slot. The program must then keep a short list there, or try the next slot, and it "
    "should move everything to a larger table before this happens too often.",
    "Before the printing press, every book in Europe was copied by hand, and a single volume "
    "could take a year to finish. Printing made books cheap enough for merchants and students to "
    "own. Within fifty years there were presses in more than two hundred towns, and new ideas "
    "could cross the continent faster than any king or bishop was able to stop them.",
    "When a central bank raises interest rates, borrowing becomes more expensive for families "
    "and for companies. They spend less, so shops find it harder to raise their prices, and "
    "inflation slowly falls. The difficulty is that the full effect may take a year or more to "
    "appear, which means that the bank must act long before it knows whether it was right.",
    "Thank you for your message, and I am sorry that the parcel arrived damaged. We will send a "
    "replacement today at no extra cost, and it should reach you by the end of the week. There "
    "is no need to return the broken lamp. If you would rather have your money back, please "
    "reply to this email and we will arrange a full refund.",
    "The heart is a muscle with four chambers. The right side receives blood from the body and "
    "pumps it to the lungs, where it takes up oxygen. The left side then pushes it out through "
    "the arteries to every organ. During hard exercise the heart may beat three times as fast as "
    "it does at rest, and it also moves more blood with each beat.",
)
