// Run as: node vercel_ai.mjs FORM URL. FORM is "7" (GenAI attributes), "7-legacy" or "6" (both ai.* attributes).

import { readFileSync } from "node:fs";
import { LegacyOpenTelemetry } from "@ai-sdk/otel";
import { z } from "zod";
import { record, weather } from "./with_vercel_ai.mjs";

const [form, url] = process.argv.slice(2);
const { generateText, stepCountIs, hasToolCall, tool } = await import(form === "6" ? "ai6" : "ai");
const { createOpenAI } = await import(form === "6" ? "openai6" : "@ai-sdk/openai");
const provider = record(form === "7-legacy" ? new LegacyOpenTelemetry() : undefined);

async function converse(sessionId, questions) {
  const model = createOpenAI({ baseURL: `${url}/${sessionId}` }).chat("mock");
  const context = { sessionId, tags: ["canary"], promptVersion: "7" };
  const includeRuntimeContext = { sessionId: true, tags: true, promptVersion: true };
  const ask = (functionId, system, more) =>
    generateText({
      model,
      system,
      stopWhen: [stepCountIs(5), hasToolCall("transfer_to_billing")],
      ...(form === "6"
        ? { experimental_telemetry: { isEnabled: true, functionId, metadata: context } }
        : { runtimeContext: context, telemetry: { functionId, includeRuntimeContext } }),
      ...more,
    });
  const tools = {
    weather,
    book: tool({
      inputSchema: z.object({ city: z.string() }),
      execute: async () => Promise.reject(new Error("no seats")),
    }),
    research: tool({
      inputSchema: z.object({ input: z.string() }),
      execute: async ({ input }) => (await ask("researcher", "You research.", { prompt: input })).text,
    }),
    transfer_to_billing: tool({ inputSchema: z.object({}), execute: async () => "Transferred." }),
  };
  const messages = [];
  for (const content of questions) {
    messages.push({ role: "user", content });
    const result = await ask("desk", "Be brief.", { messages, tools });
    messages.push(...(result.responseMessages ?? result.response.messages));
    if (result.toolCalls.some((call) => call.toolName === "transfer_to_billing")) {
      await ask("billing", "You handle billing.", { messages });
    }
  }
}

for (const [name, questions] of Object.entries(JSON.parse(readFileSync(new URL("questions.json", import.meta.url))))) {
  await converse(name, questions).catch((error) => {
    if (!error.message.includes("refused by policy")) throw error;
  });
}
await provider.shutdown();
