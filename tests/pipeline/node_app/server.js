// Usage: node server.js PORT [--forward-traceparent]
const { createServer } = require("node:http");
const { json } = require("node:stream/consumers");
const { answerQuestion } = require("./desk.js");

const port = Number(process.argv[2]);
const shouldForwardTraceparent = process.argv.includes("--forward-traceparent");

createServer(async (request, response) => {
  const { traceparent } = request.headers;
  const headers = shouldForwardTraceparent && traceparent ? { traceparent } : {};
  response.setHeader("content-type", "application/json");
  try {
    const { input } = await json(request);
    response.end(JSON.stringify({ output: await answerQuestion(input, headers) }));
  } catch (error) {
    response.writeHead(500).end(JSON.stringify({ error: error.message }));
  }
}).listen(port, "127.0.0.1");
