// Each agent's command lines, and the part of its vendor's API that the stub implements.
// `createEvents(request, toolCall)` returns a streamed response that makes `toolCall`, or else ends the turn.
import { randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { CHECKOUT_DIRECTORY } from '../../test/support/daemon.js';

export const INSTALL_PREFIX = join(CHECKOUT_DIRECTORY, '.toolchain/real-agents');
export const MCP_SERVER_PACKAGE = '@modelcontextprotocol/server-memory';
export const FINAL_TEXT = 'stub-turn-complete';

const createId = (prefix) => `${prefix}_${randomUUID().replaceAll('-', '')}`;

const claudeCode = {
  packageName: '@anthropic-ai/claude-code',
  hosts: ['api.anthropic.com', 'platform.claude.com'],
  secretName: 'ANTHROPIC_API_KEY',
  getApiKey: (headers) => headers['x-api-key'],
  getArgv: (prompt) => ['claude', '--print', prompt, '--allowedTools', 'Bash,Read,Edit'],
  getResumeArgv: (prompt) => ['claude', '--continue', '--print', prompt],
  getToolCalls: (command, path) => [
    { name: 'Bash', input: { command } },
    { name: 'Read', input: { file_path: path } },
    { name: 'Edit', input: { file_path: path, old_string: 'original', new_string: 'edited' } },
  ],
  modelPath: /^\/v1\/messages(\?|$)/,
  isAgentRequest: ({ tools }) => tools?.length > 0,
  createEvents({ model }, toolCall) {
    const usage = { input_tokens: 1, output_tokens: 1 };
    const [block, delta] = toolCall
      ? [
          { type: 'tool_use', id: createId('toolu'), name: toolCall.name, input: {} },
          { type: 'input_json_delta', partial_json: JSON.stringify(toolCall.input) },
        ]
      : [
          { type: 'text', text: '' },
          { type: 'text_delta', text: FINAL_TEXT },
        ];
    const message = { id: createId('msg'), type: 'message', role: 'assistant', model, content: [], usage };
    return [
      { type: 'message_start', message },
      { type: 'content_block_start', index: 0, content_block: block },
      { type: 'content_block_delta', index: 0, delta },
      { type: 'content_block_stop', index: 0 },
      { type: 'message_delta', delta: { stop_reason: toolCall ? 'tool_use' : 'end_turn' }, usage },
      { type: 'message_stop' },
    ];
  },
};

const CODEX_ARGV = ['codex', '--sandbox', 'danger-full-access', 'exec'];
const codex = {
  packageName: '@openai/codex',
  hosts: ['api.openai.com'],
  secretName: 'CODEX_API_KEY',
  getApiKey: (headers) => headers.authorization?.replace('Bearer ', ''),
  getArgv: (prompt) => [...CODEX_ARGV, prompt],
  getResumeArgv: (prompt) => [...CODEX_ARGV, 'resume', '--last', prompt],
  getToolCalls: (command, path) => [
    { type: 'function_call', name: 'exec_command', arguments: JSON.stringify({ cmd: command }) },
    {
      type: 'custom_tool_call',
      name: 'apply_patch',
      input: `*** Begin Patch\n*** Update File: ${path}\n@@\n-original\n+edited\n*** End Patch\n`,
    },
  ],
  modelPath: /^\/v1\/responses$/,
  // A WebSocket connection starts with a request that only warms the server's cache.
  isAgentRequest: ({ generate }) => generate !== false,
  createEvents({ generate }, toolCall) {
    const response = { id: createId('resp') };
    const item = toolCall
      ? { ...toolCall, call_id: createId('call') }
      : { type: 'message', role: 'assistant', content: [{ type: 'output_text', text: FINAL_TEXT }] };
    return [
      { type: 'response.created', response },
      ...(generate === false ? [] : [{ type: 'response.output_item.done', item }]),
      { type: 'response.completed', response },
    ];
  },
};

const GEMINI_ARGV = ['gemini', '--skip-trust', '--yolo', '--model', 'gemini-2.5-flash'];
const geminiCli = {
  packageName: '@google/gemini-cli',
  hosts: ['generativelanguage.googleapis.com'],
  secretName: 'GEMINI_API_KEY',
  getApiKey: (headers) => headers['x-goog-api-key'],
  // The policy must override this setting.
  workspaceFiles: { '.gemini/settings.json': JSON.stringify({ tools: { sandbox: true } }) },
  getArgv: (prompt) => [...GEMINI_ARGV, '--prompt', prompt],
  getResumeArgv: (prompt) => [...GEMINI_ARGV, '--resume', 'latest', '--prompt', prompt],
  getToolCalls: (command, path) => [
    { name: 'run_shell_command', args: { command } },
    { name: 'replace', args: { file_path: path, instruction: 'Edit.', old_string: 'original', new_string: 'edited' } },
  ],
  modelPath: /:streamGenerateContent/,
  isAgentRequest: ({ tools }) => tools?.length > 0,
  createEvents(request, toolCall) {
    const parts = [toolCall ? { functionCall: toolCall } : { text: FINAL_TEXT }];
    return [{ candidates: [{ content: { role: 'model', parts }, finishReason: 'STOP' }] }];
  },
};

export const AGENTS = { 'claude-code': claudeCode, codex, 'gemini-cli': geminiCli };
