import { Client } from '@modelcontextprotocol/client';
import { StdioClientTransport } from '@modelcontextprotocol/client/stdio';
import { SYSTEM_PATH } from '../../support/daemon.js';
import { UNSET_NODE_OPTIONS } from '../../support/shell.js';

/**
 * Spawns an MCP server and connects the official client, which validates each result against the tool's output schema.
 */
export async function startMcpClient(t, { command, args, env, cwd }, options) {
  const transport = new StdioClientTransport({
    ...{ command: 'env', args: [...UNSET_NODE_OPTIONS, command, ...args], cwd, stderr: 'pipe' },
    env: { PATH: SYSTEM_PATH, ...env },
  });
  let stderr = '';
  transport.stderr.on('data', (chunk) => (stderr += chunk));
  const client = new Client({ name: 'test', version: '1' }, options);
  t.teardown(() => client.close());
  await client.connect(transport);
  return {
    ...{ client, pid: transport.pid, getStderr: () => stderr },
    tools: Object.fromEntries((await client.listTools()).tools.map((tool) => [tool.name, tool])),
    callTool: (name, args, requestOptions) => client.callTool({ name, arguments: args }, requestOptions),
  };
}
