/** The address of the gateway's DNS server inside a sandbox. */
export const DNS_ADDRESS = '127.0.0.53';
export const DNS_PORT = 53;
