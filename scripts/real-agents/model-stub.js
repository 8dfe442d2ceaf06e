import http from 'node:http';
import https from 'node:https';
import { text } from 'node:stream/consumers';
import { WebSocketServer } from 'ws';
import { createCertificates, startServer } from '../../test/support/network.js';

/**
 * Serves `agent.hosts` behind a CONNECT proxy on loopback, so that the shipped policy needs no change. Each agent
 * request consumes one entry of `toolCalls`. `network` is the daemon's configuration for it.
 */
export async function startModelStub(t, agent, toolCalls) {
  const { caFile, identity } = await createCertificates(t, agent.hosts);
  const requests = [];
  const createEvents = ({ headers }, body) => {
    const request = JSON.parse(body);
    requests.push({ apiKey: agent.getApiKey(headers), body });
    return agent.createEvents(request, agent.isAgentRequest(request) ? toolCalls.shift() : undefined);
  };
  const server = https.createServer(identity, async (request, response) => {
    const body = await text(request);
    // Claude Code's connectivity check.
    if (request.url.endsWith('/hello')) return response.end('{}');
    if (!agent.modelPath.test(request.url)) return response.writeHead(404).end();
    response.writeHead(200, { 'content-type': 'text/event-stream' });
    for (const event of createEvents(request, body))
      response.write(`${event.type ? `event: ${event.type}\n` : ''}data: ${JSON.stringify(event)}\n\n`);
    response.end();
  });
  new WebSocketServer({ server }).on('connection', (socket, request) =>
    socket
      .on('error', () => undefined)
      .on('message', (message) => {
        for (const event of createEvents(request, message.toString())) socket.send(JSON.stringify(event));
      }),
  );
  const proxy = http.createServer().on('connect', (request, socket) => {
    socket.write('HTTP/1.1 200 OK\r\n\r\n');
    server.emit('connection', socket);
  });
  const { port } = await startServer(t, proxy);
  const hosts = Object.fromEntries(agent.hosts.map((host) => [host, []]));
  return { requests, network: { proxy: `http://127.0.0.1:${port}`, hosts, caFiles: [caFile] } };
}
