// A web server on loopback, in a separate process. `GET /N` returns N megabytes. It prints its port.
import { createServer } from 'node:http';
import { Readable } from 'node:stream';
import { MB } from './workloads.js';

const megabyteBlock = Buffer.alloc(MB, 'x');
const server = createServer((request, response) => {
  const sizeMb = Number(request.url.split(/[/?]/)[1]);
  response.setHeader('content-length', sizeMb * MB);
  if (sizeMb === 0) response.end();
  else Readable.from(Array.from({ length: sizeMb }, () => megabyteBlock)).pipe(response);
}).listen(0, '127.0.0.1', () => console.log(server.address().port));
process.stdin.resume().on('end', () => process.exit());
