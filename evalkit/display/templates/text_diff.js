// The functions of display/text_diff.py, for the rows that are rendered in the browser.

// A word or any other single character, with its leading space. Each CJK character is one word.
const WORD_PATTERN = / ?(?:(?:(?![\u2e80-\ud7af])[\p{L}\p{M}\p{N}_])+|.)/gsu;
const MAX_MATCHED_WORDS = 3000; // matching takes quadratic time and memory
const MIN_MATCH_CHARS = 5; // a shorter match only fragments a change

/** Return the length of the common prefix of two strings or arrays. */
function getCommonPrefixLength(before, after) {
  let length = 0;
  while (length < before.length && before[length] === after[length]) length++;
  return length;
}

/** Return at most `maxChars` of `text` around `focusIndex`, plus "…" at each truncated end. */
function extractExcerpt(text, focusIndex = 0, maxChars = 160) {
  let start = 0;
  if (focusIndex > maxChars / 2) {
    start = focusIndex - maxChars / 4;
    start += text.slice(start, focusIndex).indexOf(" ") + 1; // advance to a word boundary, if any
  }
  const end = start + maxChars;
  const excerpt = text.slice(start, end).replace(/\p{Surrogate}/gu, ""); // a slice can split a pair
  return (start && text ? "…" : "") + excerpt + (text.length > end ? "…" : "");
}

/** Return the runs of words in a longest common subsequence, as [beforeStart, afterStart, size]. */
function findMatchingBlocks(before, after) {
  // lengths[i][j] is the length of the longest common subsequence of the suffixes from i and j.
  const lengths = Array.from(
    { length: before.length + 1 },
    () => new Uint16Array(after.length + 1),
  );
  for (let i = before.length - 1; i >= 0; i--) {
    for (let j = after.length - 1; j >= 0; j--) {
      lengths[i][j] =
        before[i] === after[j]
          ? lengths[i + 1][j + 1] + 1
          : Math.max(lengths[i + 1][j], lengths[i][j + 1]);
    }
  }
  const blocks = [];
  for (let i = 0, j = 0; i < before.length && j < after.length;) {
    let size = 0;
    while (i + size < before.length && before[i + size] === after[j + size]) size++;
    if (size) {
      blocks.push([i, j, size]);
      i += size;
      j += size;
    } else if (lengths[i + 1][j] >= lengths[i][j + 1]) {
      i++;
    } else {
      j++;
    }
  }
  return blocks.filter(
    ([start, , size]) => before.slice(start, start + size).join("").length >= MIN_MATCH_CHARS,
  );
}

/** Return `words` as nodes and strings, wrapping in `tag` those outside the [start, size] blocks. */
function markUnmatchedWords(words, blocks, tag) {
  let previousEnd = 0;
  return blocks.flatMap(([start, size]) => {
    const unmatched = words.slice(previousEnd, start).join("");
    const [, leadingSpace = "", text] = unmatched.match(/^( (?=.))?(.*)$/s);
    const mark = text && Object.assign(document.createElement(tag), { textContent: text });
    previousEnd = start + size;
    return [leadingSpace, mark, words.slice(start, previousEnd).join("")];
  });
}

/** Return each text as a list of nodes, with removed words in <del> and added words in <ins>. */
function renderWordDiff(beforeText, afterText) {
  const before = beforeText.match(WORD_PATTERN) ?? [];
  const after = afterText.match(WORD_PATTERN) ?? [];
  const prefixSize = getCommonPrefixLength(before, after);
  const suffixSize = getCommonPrefixLength(
    before.slice(prefixSize).reverse(),
    after.slice(prefixSize).reverse(),
  );
  const getMiddle = (words) =>
    words.slice(prefixSize, words.length - suffixSize).slice(0, MAX_MATCHED_WORDS);
  const middleBlocks = findMatchingBlocks(getMiddle(before), getMiddle(after));
  const blocks = [
    [0, 0, prefixSize],
    ...middleBlocks.map(([beforeStart, afterStart, size]) => [
      prefixSize + beforeStart,
      prefixSize + afterStart,
      size,
    ]),
    [before.length - suffixSize, after.length - suffixSize, suffixSize],
  ];
  return [
    markUnmatchedWords(
      before,
      blocks.map(([start, , size]) => [start, size]),
      "del",
    ),
    markUnmatchedWords(
      after,
      blocks.map(([, start, size]) => [start, size]),
      "ins",
    ),
  ];
}
