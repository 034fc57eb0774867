// Usage: echo '{"input": "Where is parcel 7"}' | node cli.js
const { json } = require("node:stream/consumers");
const { answerQuestion } = require("./desk.js");

json(process.stdin)
  .then(({ input }) => answerQuestion(input))
  .then(console.log);
