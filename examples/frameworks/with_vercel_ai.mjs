// Record the Vercel AI SDK through `stepseal serve`. `runtimeContext.sessionId` is the session.
// Install the packages that it imports. The exporter reads OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_HEADERS.

import { fileURLToPath } from "node:url";
import { openai } from "@ai-sdk/openai";
import { OpenTelemetry } from "@ai-sdk/otel";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { resourceFromAttributes } from "@opentelemetry/resources";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { generateText, registerTelemetry, stepCountIs, tool } from "ai";
import { z } from "zod";

export function record(integration = new OpenTelemetry({ runtimeContext: true, usage: true })) {
  const provider = new NodeTracerProvider({
    resource: resourceFromAttributes({ "service.name": "desk", "service.version": "1.4.0" }),
    spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter())],
  });
  provider.register();
  registerTelemetry(integration);
  return provider;
}

export const weather = tool({
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `Rain in ${city}`,
});

if (process.argv[1] === fileURLToPath(import.meta.url)) {
  const provider = record();
  await generateText({
    model: openai.chat("gpt-4o-mini"),
    prompt: "Weather in Oslo?",
    tools: { weather },
    stopWhen: stepCountIs(5),
    runtimeContext: { sessionId: "chat-1" },
    telemetry: { functionId: "desk", includeRuntimeContext: { sessionId: true } },
  });
  await provider.shutdown();
}
