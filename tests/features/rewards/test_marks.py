"""A reference matches itself and its equals, and nothing else."""

import random
from decimal import Decimal
from fractions import Fraction

import pytest

from staticfire.grading import builtin

SUPERSCRIPTS = str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")
FRAMES = [
    "{}",
    "The answer is {}.",
    "#### Step 2\nSo we get **{}**",
    "3 and 4 give\n#### {}",
    r"\boxed{{{}}} after 2 tries",
]
FRAMES += ["<answer>{}</answer>", "答案是{}", "<think>Maybe 77</think>${}$"]


def spellings(value):
    """Of a fraction whose decimals end."""
    decimal = Decimal(value.numerator) / Decimal(value.denominator)
    plain, grouped, sign = f"{decimal:f}", f"{decimal:,f}", "-" if value < 0 else ""
    digits, exponent = f"{decimal:e}".split("e")
    top, bottom = abs(value.numerator), value.denominator
    found = [plain, grouped, plain.replace("-", "−"), plain.replace("-", "–"), f"{decimal:E}", f"{decimal:e}"]
    found += [grouped.replace(",", each) for each in ("{,}", r",\!", r"\,", "'")]
    found += [rf"{digits} \times 10^{{{int(exponent)}}}", f"{digits}×10{str(int(exponent)).translate(SUPERSCRIPTS)}"]
    found += [f"{sign}${abs(decimal):,f}", f"{sign}{top}/{bottom}", rf"\frac{{{sign}{top}}}{{{bottom}}}"]
    found += [rf"{sign}\dfrac{{{top}}}{{{bottom}}}", plain + ("0" if "." in plain else ".00")]
    if top > bottom > 1:
        whole, rest = divmod(top, bottom)
        found += [f"{sign}{whole} {rest}/{bottom}", rf"{sign}{whole}\frac{{{rest}}}{{{bottom}}}"]
    return found


def random_values(count):
    chance = random.Random(0)
    for _ in range(count):
        yield Fraction(
            chance.choice([1, -1]) * chance.randrange(1, 10 ** chance.randint(1, 8)),
            chance.choice([1, 1, 2, 8, 100, 10**9]),
        )


def test_numbers_in_every_notation_match_their_equals_and_no_others():
    chance = random.Random(1)
    for value in random_values(150):
        for reference in spellings(value):
            builtin.require_markable("number", reference)
            frame = chance.choice(FRAMES)
            answer = frame.format(chance.choice(spellings(value)))
            assert builtin.number(answer, reference) == 1, (answer, reference)
            other = frame.format(chance.choice(spellings(chance.choice([-value, value * 10, value + 1, value / 2]))))
            assert builtin.number(other, reference) == 0, (other, reference)


def test_math_tells_small_numbers_apart_and_reads_their_notations():
    chance = random.Random(2)
    for value in random_values(40):
        reference, answer = chance.sample([each for each in spellings(value) if not set(each) & set("'×$–")], 2)
        assert builtin.math(rf"\boxed{{{answer}}}", reference) == 1, (answer, reference)
        assert builtin.math(rf"\boxed{{{spellings(value * 4)[0]}}}", reference) == 0, (value, reference)


@pytest.mark.parametrize(
    ("answer", "reference", "mark"),
    [
        ("4:30", "5:30", 0),
        ("At 5:30.", "5:30", 1),
        ("2024-03-01", "2023-03-01", 0),
        (r"\boxed{2^{10}}", "1024", 1),
        (r"\boxed{2\sqrt{3}}", "2", 0),
        (r"So it is 2\sqrt{3}", "3", 0),
        (r"\boxed{3, 4}", "3", 0),
        (r"\boxed{x = 3}", "3", 1),
        (r"\boxed{12\text{ cm}^2}", "12 cm²", 1),
        ("It is 2½ cups", "2.5", 1),
        ("about 1.5 million", "1500000", 1),
        ("10 000", "10000", 1),
        ("COVID-19", "19", 1),
        ("#### 1. Set up\nThen 6 * 7 -> 42", "42", 1),
        ("15%", r"15\%", 1),
        ("<think>42</think><think>so 42", "42", 0),
        (r"\boxed{42", "42", 0),
    ],
)
def test_the_final_number(answer, reference, mark):
    builtin.require_markable("number", reference)
    assert builtin.number(answer, reference) == mark


@pytest.mark.parametrize(
    "reference", ["(3)", r"3\pi", r"\sqrt{2}", "3, 4", "3 or 4", "10-12", "< 5", "5-", "x = 1, y = 2", "<think>4"]
)
def test_a_reference_that_cannot_be_read_whole_is_refused(reference):
    with pytest.raises(ValueError, match=r"plain number|several|thinking"):
        builtin.require_markable("number", reference)


EXPRESSIONS = [
    *(r"\left( 3, \frac{\pi}{2} \right)", "p - q", r"\text{Evelyn}", r"90^\circ", r"3\sqrt{13}", "6 - 5i", r"\pi"),
    *(r"x^5 - x^4 + x^3", r"\begin{pmatrix} -1/3 \\ 2/3 \end{pmatrix}", r"(-\infty, 2) \cup (3, \infty)", "1, -2"),
    *(
        r"y = 2x + 3",
        r"\$32,\!348",
        "52_8",
        r"5.4 \text{ cents}",
        r"1 \pm \sqrt{19}",
        r"\text{(C)}",
        r"\cot x",
        r"\frac43",
    ),
    *("(0.0000001, 2)", "(0.0000004, 2)", "1e-30", "2e-30"),
]


def test_an_expression_matches_itself_however_it_is_set_apart_and_no_other():
    for reference, other in zip(EXPRESSIONS, [*EXPRESSIONS[1:], EXPRESSIONS[0]], strict=True):
        builtin.require_markable("math", reference)
        for frame in ("{}", r"So $\boxed{{{}}}$.", "<answer>{}</answer>"):
            assert builtin.math(frame.format(reference), reference) == 1, reference
            assert builtin.math(frame.format(other), reference) == 0, (other, reference)
    assert builtin.math(r"The answer is 2\sqrt{3}.", r"\sqrt{12}") == 1
    assert builtin.math(r"The answer is 2\sqrt{3}.", "2") == 0
    assert builtin.math("0.333333", r"\frac{1}{3}") == 1
