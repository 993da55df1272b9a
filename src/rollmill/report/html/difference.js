// Marks the words in which two texts differ.
const MOST_CELLS = 4_000_000;
const WORDS = /[\p{L}\p{N}_]+ *|[^] */gu;
const LINES = /[^\n]*\n|[^\n]+/g;

// For each side, which of its pieces lie in a longest common subsequence.
function commonPieces(first, second) {
  const width = second.length + 1;
  const longest = new Uint16Array((first.length + 1) * width);
  for (let i = first.length - 1; i >= 0; i--) {
    for (let j = second.length - 1; j >= 0; j--) {
      const at = i * width + j;
      longest[at] = first[i] === second[j] ? longest[at + width + 1] + 1 : Math.max(longest[at + width], longest[at + 1]);
    }
  }
  const common = [new Set(), new Set()];
  for (let i = 0, j = 0; i < first.length && j < second.length; ) {
    if (first[i] === second[j]) {
      common[0].add(i++);
      common[1].add(j++);
    } else if (longest[(i + 1) * width + j] >= longest[i * width + j + 1]) i++;
    else j++;
  }
  return common;
}

function marked(pieces, common, tag) {
  const runs = [];
  pieces.forEach((piece, at) => {
    if (runs.at(-1)?.same === common.has(at)) runs.at(-1).text += piece;
    else runs.push({ same: common.has(at), text: piece });
  });
  return runs.map((run) => (run.same ? run.text : element(tag, "", run.text)));
}

// Texts too long to compare by word are compared by line, and failing that as wholes.
function differences(chosen, rejected) {
  const sides = [WORDS, LINES, /[^]+/g]
    .map((pattern) => [chosen, rejected].map((text) => text.match(pattern) ?? []))
    .find(([first, second]) => first.length * second.length <= MOST_CELLS);
  const common = commonPieces(...sides.map((pieces) => pieces.map((piece) => piece.replace(/ +$/, ""))));
  return [marked(sides[0], common[0], "ins"), marked(sides[1], common[1], "del")];
}
