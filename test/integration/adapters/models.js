// One scripted model per framework. Each makes the specified tool calls, one per turn, and then returns "done". Tracing
// is disabled because it would open network connections.
Object.assign(process.env, {
  OPENAI_AGENTS_DISABLE_TRACING: '1',
  LANGSMITH_TRACING: 'false',
  LANGCHAIN_TRACING_V2: 'false',
});

export async function createAiModel(calls) {
  const { MockLanguageModelV4 } = await import('ai/test');
  const createTurn = (finishReason, part) => ({
    ...{ content: [part], finishReason: { unified: finishReason }, warnings: [] },
    usage: { inputTokens: {}, outputTokens: {} },
  });
  const turns = calls.map(([toolName, input], index) =>
    createTurn('tool-calls', { type: 'tool-call', toolCallId: `call${index}`, toolName, input: JSON.stringify(input) }),
  );
  return new MockLanguageModelV4({ doGenerate: [...turns, createTurn('stop', { type: 'text', text: 'done' })] });
}

export async function createOpenaiModel(items) {
  const { assistantMessage, ScriptedModel } = await import('@openai/agents/testing');
  const turns = items.map((item, index) => [{ callId: `call${index}`, status: 'completed', ...item }]);
  return new ScriptedModel([...turns, [assistantMessage('done')]]);
}

export async function createLangchainModel(calls) {
  const { AIMessage } = await import('@langchain/core/messages');
  const { fakeModel } = await import('@langchain/core/testing');
  const model = fakeModel();
  for (const [name, args] of calls) model.respondWithTools([{ name, args }]);
  return model.respond(new AIMessage('done'));
}
