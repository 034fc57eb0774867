// A help desk that answers questions about orders, with one tool.
const { readFileSync } = require("node:fs");
const { join } = require("node:path");
const { Anthropic } = require("@anthropic-ai/sdk");

const MAX_TURNS = 5;
const client = new Anthropic();
const system = readFileSync(join(__dirname, "prompts", "policy.md"), "utf8");
const tools = [
  {
    name: "look_up",
    description: "Gives the status of an order.",
    input_schema: { type: "object", properties: { order: { type: "string" } }, required: ["order"] },
  },
];

function runTool({ id, input }) {
  return { type: "tool_result", tool_use_id: id, content: `${input.order}: shipped` };
}

// Returns the answer to `question`. `headers` are added to each model request.
async function answerQuestion(question, headers = {}) {
  const messages = [{ role: "user", content: question }];
  for (let turn = 0; turn < MAX_TURNS; turn++) {
    const request = { model: "claude-haiku-4-5", max_tokens: 100, system, tools, messages };
    const { content } = await client.messages.create(request, { headers });
    const toolCalls = content.filter((block) => block.type === "tool_use");
    if (toolCalls.length === 0) return content.at(-1).text;
    messages.push({ role: "assistant", content }, { role: "user", content: toolCalls.map(runTool) });
  }
  throw new Error(`No answer after ${MAX_TURNS} turns.`);
}

module.exports = { answerQuestion };
