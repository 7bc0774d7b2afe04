"""Model-written queries that few routers have a slug for. `evaluate --off-topic` takes a user's own instead."""

OFF_TOPIC = """\
Who painted the ceiling of the Sistine Chapel?
how long do giant tortoises live
Is Pluto larger than our moon?
I think the ferns in the hallway have got too much sun.
What is the past tense of to lie?
my knitting keeps curling at the edges
Explain the offside rule to a child.
Why did the Western Roman Empire fall?
good morning, lovely to meet you
Can penguins taste fish?
Write four lines about an autumn river.
the neighbours' cat is on our shed again
Which is heavier, gold or lead?
How do I get candle wax out of a tablecloth?
What key has three sharps?
asdf qwer zxcv
My grandmother used to keep bees.
Are there volcanoes in Antarctica?
How does a knight move in chess?
Prove that the square root of two is irrational.
what do tadpoles eat
I dreamt that I was a lighthouse.
Who wrote Middlemarch?
How deep should tulip bulbs go?
Why is the sea salty but not the rain?
the tent pole snapped in the wind last night
What is the difference between a moth and a butterfly?
How were the stones of Stonehenge moved?
Is it bad luck to see one magpie?
teach me to juggle
My watercolours turn muddy when I mix them.
What do the five Olympic rings stand for?
How many bones are in a human foot?
blue elephants whisper under seven umbrellas
Why do leaves change colour?
Which knot holds best on wet rope?
The mayor opened the new bridge on Tuesday.
Do octopuses sleep?
What did Stoic philosophers believe?
how to sharpen a chisel by hand
When is the next total eclipse of the sun?
I can never remember the words to that sea shanty.
Is a tomato a berry?
What makes a violin sound different from a viola?
How high can a flea jump?
we walked along the canal until it got dark
Where did the potato come from?
What glaze is safe for a clay teapot?
Why do cats purr?
Name a river that flows north.
""".splitlines()
